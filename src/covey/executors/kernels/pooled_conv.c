/* A convolution of stride 1, a 2 × 2 max-pool and perhaps a ReLU, with weights for each client.
   Only one output in four survives the pool, so the backward pass visits those alone.

   Defined when compiling: the input's H, W and C, the filters' KH, KW and O, and RELU.
   Images are [H, W, C], and outputs [PH, PW, O]. Weights are [O, C, KH, KW], as in torch. */
#include <stdlib.h>
#include <string.h>

typedef float vec __attribute__((vector_size(32), aligned(4)));
typedef int flags __attribute__((vector_size(32), aligned(4)));

#define PH ((H - KH + 1) / 2)
#define PW ((W - KW + 1) / 2)
#define WINDOWS (PH * PW)
#define RUN (KW * C) /* A row of a patch is contiguous. */
#define DEAD 4       /* In place of the winning corner, where the ReLU stopped it. */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#define PICK(when, a, b) (((when) & (flags)(a)) | (~(when) & (flags)(b)))
#define CORNER(q) (((q) / 2 * W + (q) % 2) * C)
#define ORIGIN(window) (((window) / PW * W + (window) % PW) * 2 * C)
#define WEIGHT(o, y, t) (((o) * C + (t) % C) * KH * KW + (y) * KW + (t) / C)

/* A tile has eight sums: four corners, of two windows or of two vectors of filters. */
#define VECTORS (O > 8 ? 2 : 1)
#define TOGETHER (2 / VECTORS)
#define SPAN (8 * VECTORS)
#define TILES ((O + SPAN - 1) / SPAN)

static void pool_tile(const float *image, const vec *filters, int window, int first, float *y,
                      unsigned char *won) {
  const vec *w = filters + VECTORS;
  const float *at[TOGETHER];
  vec sum[TOGETHER][4][VECTORS];
  UNROLLED(t, TOGETHER) {
    at[t] = image + ORIGIN(MIN(window + t, WINDOWS - 1));
    UNROLLED(q, 4) UNROLLED(v, VECTORS) sum[t][q][v] = filters[v];
  }
  for (int row = 0; row < KH; row++)
#pragma GCC unroll 5
    for (int i = 0; i < RUN; i++, w += VECTORS)
      UNROLLED(t, TOGETHER) UNROLLED(q, 4) UNROLLED(v, VECTORS)
        sum[t][q][v] += at[t][row * W * C + i + CORNER(q)] * w[v];
  UNROLLED(t, TOGETHER) UNROLLED(v, VECTORS) {
    vec best = sum[t][0][v];
    flags corner = {0};
    UNROLLED(q, 3) { /* As in torch, the first of equals wins, and so does NaN. */
      vec next = sum[t][q + 1][v];
      flags better = (next > best) | (next != next);
      best = (vec)PICK(better, next, best), corner = PICK(better, (flags){0} + q + 1, corner);
    }
    if (RELU) {
      flags dead = best <= 0;
      best = (vec)(~dead & (flags)best), corner = PICK(dead, (flags){0} + DEAD, corner);
    }
    typedef char bytes __attribute__((vector_size(32)));
    bytes low = __builtin_shuffle((bytes)corner, (bytes){0, 4, 8, 12, 16, 20, 24, 28});
    const int o = first + 8 * v, place = (window + t) * O + o;
    if (window + t >= WINDOWS || o >= O) continue;
    if (o + 8 <= O) memcpy(y + place, &best, 32), memcpy(won + place, &low, 8);
    else memcpy(y + place, &best, O % 8 * 4), memcpy(won + place, &low, O % 8);
  }
}

void forward(long clients, long batch, const float *x, long x_next, const float *w, long w_next,
             const float *bias, long bias_next, float *y, unsigned char *won, long threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    enum { TILE = (1 + KH * RUN) * SPAN }; /* The biases, then a line for each place in a patch. */
    float *packed = memset(aligned_alloc(32, TILES * TILE * 4), 0, TILES * TILE * 4);
    for (int o = 0; o < O; o++) {
      float *lane = packed + o / SPAN * TILE + o % SPAN;
      if (bias) *lane = bias[g * bias_next + o];
      for (int i = 0; i < KH * RUN; i++) lane[(1 + i) * SPAN] = w[g * w_next + WEIGHT(o, i / RUN, i % RUN)];
    }
    for (long s = 0; s < batch; s++) {
      const long out = (g * batch + s) * WINDOWS * O;
      for (int tile = 0; tile < TILES; tile++)
        for (int window = 0; window < WINDOWS; window += TOGETHER)
          pool_tile(x + g * x_next + s * H * W * C, (vec *)(packed + tile * TILE), window,
                    tile * SPAN, y + out, won + out);
    }
    free(packed);
  }
}

/* Here a filter is KH rows of whole vectors. Lanes past RUN hold zeros, or are thrown away. */
#define ACROSS ((RUN + 7) / 8)
#define PATCH (KH * ACROSS)
#define PASSES ((PATCH + 11) / 12)
#define CHUNK ((PATCH + PASSES - 1) / PASSES)
#define OFFSET(v) (MIN(v, PATCH - 1) / ACROSS * W * C + MIN(v, PATCH - 1) % ACROSS * 8)
#define PADDED (PASSES * CHUNK)

void backward(long clients, long batch, const float *x, long x_next, const float *w, long w_next,
              const float *gy, const unsigned char *won, float *gx, float *gw, float *gb,
              long threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    enum { IMAGE = H * W * C + 8, BYTES = 2 * O * PADDED * 32 };
    vec *filters = memset(aligned_alloc(32, BYTES), 0, BYTES), *sums = filters + O * PADDED;
    float *image = calloc(2 * IMAGE + WINDOWS, 4), *below = image + IMAGE, *slopes = below + IMAGE;
    int *places = malloc(2 * WINDOWS * 4), *origins = places + WINDOWS;
    static const int corners[] = {CORNER(0), CORNER(1), CORNER(2), CORNER(3), 0};
    for (int window = 0; window < WINDOWS; window++) origins[window] = ORIGIN(window);
    for (int o = 0; o < O; o++) {
      gb[g * O + o] = 0;
      for (int i = 0; gx && i < KH * RUN; i++)
        ((float *)(filters + o * PADDED + i / RUN * ACROSS))[i % RUN] = w[g * w_next + WEIGHT(o, i / RUN, i % RUN)];
    }
    for (long s = 0; s < batch; s++) {
      const long out = (g * batch + s) * WINDOWS * O;
      memcpy(image, x + g * x_next + s * H * W * C, H * W * C * 4);
      if (gx) memset(below, 0, IMAGE * 4);
      for (int o = 0; o < O; o++) {
        int live = 0;
        for (int window = 0; window < WINDOWS; window++) {
          const int corner = won[out + window * O + o];
          places[live] = origins[window] + corners[corner];
          slopes[live] = gy[out + window * O + o];
          live += corner != DEAD;
        }
        for (int pass = 0; pass < PASSES; pass++) {
          vec sum[CHUNK], *total = sums + o * PADDED + pass * CHUNK;
          float bias = 0;
          UNROLLED(v, CHUNK) sum[v] = total[v];
          for (int i = 0; i < live; i++) {
            const float *patch = image + places[i];
            bias += slopes[i];
            UNROLLED(v, CHUNK) sum[v] += slopes[i] * *(vec *)(patch + OFFSET(pass * CHUNK + v));
          }
          UNROLLED(v, CHUNK) total[v] = sum[v];
          if (!pass) gb[g * O + o] += bias;
        }
        for (int i = 0; gx && i < live; i++) {
          const float slope = slopes[i];
          const vec *filter = filters + o * PADDED;
          float *patch = below + places[i];
          UNROLLED(row, KH) UNROLLED(v, ACROSS)
            *(vec *)(patch + row * W * C + 8 * v) += slope * filter[row * ACROSS + v];
        }
      }
      if (gx) memcpy(gx + (g * batch + s) * H * W * C, below, H * W * C * 4);
    }
    for (int o = 0; o < O; o++)
      for (int i = 0; i < KH * RUN; i++)
        gw[g * O * KH * RUN + WEIGHT(o, i / RUN, i % RUN)] = ((float *)(sums + o * PADDED + i / RUN * ACROSS))[i % RUN];
    free(filters), free(image), free(places);
  }
}

/* A convolution of stride 1, a 2 × 2 max-pool and perhaps a ReLU, with weights for each client.
   Only one output in four survives the pool, so the backward pass visits those alone.

   Defined when compiling: the input's C, IH and IW, the padding PY and PX, the filters' KH, KW and O,
   and RELU. Inputs, weights and outputs are laid out as in torch. In between, an image is padded
   to [H, W, C], and an output is [PH, PW, O]. */
#include <stdlib.h>
#include <string.h>

typedef float vec __attribute__((vector_size(32), aligned(4)));
typedef int flags __attribute__((vector_size(32), aligned(4)));

#define H (IH + 2 * PY)
#define W (IW + 2 * PX)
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
#define WEIGHT(o, i) (((o) * C + (i) % C) * KH * KW + (i) / C) /* i runs along [KH, KW, C]. */
/* Visits each value of an input, with its `place` there and its `pixel` in the padded image. */
#define EACH_INPUT                                                        \
  for (int c = 0, place = 0; c < C; c++)                                  \
    for (int row = PY; row < PY + IH; row++)                              \
      for (int pixel = row * W + PX; pixel < row * W + PX + IW; pixel++, place++)

static void frame(float *restrict image, const float *restrict x) {
  EACH_INPUT image[pixel * C + c] = x[place];
}

/* A tile has eight sums: four corners, of two windows or of two vectors of filters. */
#define VECTORS (O > 8 ? 2 : 1)
#define TOGETHER (2 / VECTORS)
#define SPAN (8 * VECTORS)
#define TILES ((O + SPAN - 1) / SPAN)

static void pool_tile(const float *image, const vec *filters, int window, int first, float *y,
                      int *won) {
  const vec *w = filters + VECTORS;
  const float *at[TOGETHER];
  vec sum[TOGETHER][4][VECTORS];
  UNROLLED(t, TOGETHER) {
    at[t] = image + ORIGIN(MIN(window + t, WINDOWS - 1));
    UNROLLED(q, 4) UNROLLED(v, VECTORS) sum[t][q][v] = filters[v];
  }
  for (int row = 0; row < KH; row++)
#pragma GCC unroll 1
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
    const int o = first + 8 * v, place = (window + t) * O + o;
    if (o >= O) continue;
    *(vec *)(y + place) = best; /* Lanes past O land on the next window, which comes later. */
    *(flags *)(won + place) = corner;
  }
}

void forward(long clients, long batch, const float *x, long x_next, const float *w, long w_next,
             const float *bias, long bias_next, float *y, int *won, long threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    enum { TILE = (1 + KH * RUN) * SPAN }; /* The biases, then a line for each place in a patch. */
    float *packed = memset(aligned_alloc(32, TILES * TILE * 4), 0, TILES * TILE * 4);
    float *image = calloc(H * W * C, 4), *pooled = malloc(((WINDOWS + 1) * O + 8) * 4);
    int *corners = malloc(((WINDOWS + 1) * O + 8) * 4);
    for (int o = 0; o < O; o++) {
      float *lane = packed + o / SPAN * TILE + o % SPAN;
      if (bias) *lane = bias[g * bias_next + o];
      for (int i = 0; i < KH * RUN; i++) lane[(1 + i) * SPAN] = w[g * w_next + WEIGHT(o, i)];
    }
    for (long s = 0; s < batch; s++) {
      const long out = (g * batch + s) * WINDOWS * O;
      frame(image, x + g * x_next + s * C * IH * IW);
      for (int tile = TILES - 1; tile >= 0; tile--)
        for (int window = 0; window < WINDOWS; window += TOGETHER)
          pool_tile(image, (vec *)(packed + tile * TILE), window, tile * SPAN, pooled, corners);
      for (int o = 0; o < O; o++)
        for (int window = 0; window < WINDOWS; window++)
          y[out + o * WINDOWS + window] = pooled[window * O + o];
      memcpy(won + out, corners, WINDOWS * O * 4);
    }
    free(packed), free(image), free(pooled), free(corners);
  }
}

/* A filter's gradient is KH rows of whole vectors, whose lanes past RUN are thrown away. */
#define ACROSS ((RUN + 7) / 8)
#define PATCH (KH * ACROSS)
#define PASSES ((PATCH + 11) / 12)
#define CHUNK ((PATCH + PASSES - 1) / PASSES)
#define OFFSET(v) (MIN(v, PATCH - 1) / ACROSS * W * C + MIN(v, PATCH - 1) % ACROSS * 8)
#define PADDED (PASSES * CHUNK)
/* The image's gradient has whole vectors for each pixel, so that stores never straddle. */
#define PIXEL ((C + 7) / 8)
#define FILTER (KH * KW * PIXEL)

void backward(long clients, long batch, const float *x, long x_next, const float *w, long w_next,
              const float *gy, const int *won, float *gx, float *gw, float *gb,
              long threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    enum { BYTES = (O * (PADDED + FILTER) + H * W * PIXEL) * 32 };
    vec *sums = memset(aligned_alloc(32, BYTES), 0, BYTES);
    vec *filters = sums + O * PADDED, *below = filters + O * FILTER;
    float *image = calloc(H * W * C + 8 + WINDOWS, 4), *slopes = image + H * W * C + 8;
    int *places = malloc(2 * WINDOWS * 4), *origins = places + WINDOWS;
    static const int corners[] = {CORNER(0), CORNER(1), CORNER(2), CORNER(3), 0};
    for (int window = 0; window < WINDOWS; window++) origins[window] = ORIGIN(window);
    for (int o = 0; o < O; o++) {
      gb[g * O + o] = 0;
      for (int i = 0; gx && i < KH * RUN; i++)
        ((float *)(filters + o * FILTER + i / C * PIXEL))[i % C] = w[g * w_next + WEIGHT(o, i)];
    }
    for (long s = 0; s < batch; s++) {
      const long out = (g * batch + s) * WINDOWS * O;
      frame(image, x + g * x_next + s * C * IH * IW);
      if (gx) memset(below, 0, H * W * PIXEL * 32);
      for (int o = 0; o < O; o++) {
        int live = 0;
        for (int window = 0; window < WINDOWS; window++) {
          const int corner = won[out + window * O + o];
          places[live] = origins[window] + corners[corner];
          slopes[live] = gy[out + o * WINDOWS + window];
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
          const vec *filter = filters + o * FILTER;
          vec *patch = below + (unsigned)places[i] / C * PIXEL;
          UNROLLED(row, KH) UNROLLED(v, KW * PIXEL)
            patch[row * W * PIXEL + v] += slope * filter[row * KW * PIXEL + v];
        }
      }
      if (gx) EACH_INPUT gx[(g * batch + s) * C * IH * IW + place] = ((float *)(below + pixel * PIXEL))[c];
    }
    for (int o = 0; o < O; o++)
      for (int i = 0; i < KH * RUN; i++)
        gw[g * O * KH * RUN + WEIGHT(o, i)] = ((float *)(sums + o * PADDED + i / RUN * ACROSS))[i % RUN];
    free(sums), free(image), free(places);
  }
}

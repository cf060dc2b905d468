/* A convolution with weights for each client.
   Images are [height, width, channels]. Weights are [filters, channels, rows, columns], as in torch. */
#include "product.h"

typedef struct { long size, outputs, taps, stride, padding; } Side;
typedef struct { long batch, channels, filters; Side down, across; } Shape;

/* Along one side, output i of `count` reads `taps` pixels from first + i · stride on, and is
   written to pixel place + i · spacing. The weights of neighbouring taps are `step` apart. */
typedef struct { long size, count, first, stride, taps, step, place, spacing; } Sweep;

static long extent(Sweep side) { return (side.count - 1) * side.stride + side.taps; }

/* Copy what the sweeps read of an image into a frame, whose margins stay zero. */
static void frame(float *framed, const float *image, long channels, Sweep down, Sweep across) {
  const long left = MAX(across.first, 0), right = MIN(across.size, across.first + extent(across));
  const long bottom = MIN(down.size, down.first + extent(down));
  for (long row = MAX(down.first, 0); row < bottom && left < right; row++)
    memcpy(framed + ((row - down.first) * extent(across) + left - across.first) * channels,
           image + (row * across.size + left) * channels, (right - left) * channels * 4);
}

/* Slide filters over a batch. Both the forward pass and the input's gradient are this. */
static void slide(long batch, const float *x, long channels, Sweep down, Sweep across,
                  const float *w, long w_channel, long w_filter, float *y, long filters,
                  long y_height, long y_width, int add) {
  const long line = extent(across) * channels, run = across.taps * channels;
  const long panel = down.taps * run * WIDE, tiles = (filters + WIDE - 1) / WIDE;
  float *packed = aligned_alloc(64, (tiles * panel + WIDE) * 4), *next = packed;
  for (long first = 0; first < filters; first += WIDE)
    for (long i = 0; i < down.taps; i++)
      for (long j = 0; j < across.taps; j++)
        for (long c = 0; c < channels; c++, next += WIDE)
          for (long o = first; o < MIN(first + WIDE, filters); o++)
            next[o - first] = w[o * w_filter + c * w_channel + i * down.step + j * across.step];
  float *framed = calloc(extent(down) * line + 1, 4);
  long *from = grid(down.count, down.stride * line, across.count, across.stride * channels);
  long *to = grid(down.count, down.spacing * y_width * filters, across.count, across.spacing * filters);
  const Walk walk = {down.taps, run, line, 1, run * WIDE, WIDE};
  for (long s = 0; s < batch; s++) {
    frame(framed, x + s * down.size * across.size * channels, channels, down, across);
    float *out = y + ((s * y_height + down.place) * y_width + across.place) * filters;
    multiply(framed, from, down.count * across.count, packed, panel, filters, out, to, walk, add);
  }
  free(packed), free(framed), free(from), free(to);
}

static Sweep forwards(Side side, long step) {
  return (Sweep){side.size, side.outputs, -side.padding, side.stride, side.taps, step, 0, 1};
}

/* The input's pixels place, place + stride and so on all meet the same taps, here in reverse. */
static Sweep backwards(Side side, long place, long step, long *last_tap) {
  const long phase = (place + side.padding) % side.stride;
  const long taps = (side.taps - phase + side.stride - 1) / side.stride;
  *last_tap += (phase + (taps - 1) * side.stride) * step;
  return (Sweep){side.outputs, (side.size - place + side.stride - 1) / side.stride,
                 (place + side.padding) / side.stride - taps + 1, 1, taps, -side.stride * step,
                 place, side.stride};
}

void forward(const Shape *shape, long clients, const float *x, const float *w, long w_next,
             const float *bias, long bias_next, float *y, long threads) {
  const Side down = shape->down, across = shape->across;
  const long channels = shape->channels, filters = shape->filters, taps = down.taps * across.taps;
  const long pixels = shape->batch * down.outputs * across.outputs;
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    float *out = y + g * pixels * filters;
    for (long i = 0; bias && i < pixels; i++)
      memcpy(out + i * filters, bias + g * bias_next, filters * 4);
    slide(shape->batch, x + g * shape->batch * down.size * across.size * channels, channels,
          forwards(down, across.taps), forwards(across, 1), w + g * w_next, taps, channels * taps,
          out, filters, down.outputs, across.outputs, bias != NULL);
  }
}

void to_input(const Shape *shape, long clients, const float *gy, const float *w, long w_next,
              float *gx, long threads) {
  const Side down = shape->down, across = shape->across;
  const long channels = shape->channels, filters = shape->filters, taps = down.taps * across.taps;
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++)
    for (long i = 0; i < MIN(down.stride, down.size); i++)
      for (long j = 0; j < MIN(across.stride, across.size); j++) {
        long tap = 0;
        const Sweep rows = backwards(down, i, across.taps, &tap);
        const Sweep columns = backwards(across, j, 1, &tap);
        slide(shape->batch, gy + g * shape->batch * down.outputs * across.outputs * filters, filters,
              rows, columns, w + g * w_next + tap, channels * taps, taps,
              gx + g * shape->batch * down.size * across.size * channels, channels, down.size,
              across.size, 0);
      }
}

void to_weight(const Shape *shape, long clients, const float *gy, const float *x, float *gw,
               long threads) {
  const Sweep down = forwards(shape->down, 0), across = forwards(shape->across, 0);
  const long channels = shape->channels, filters = shape->filters, taps = down.taps * across.taps;
  const long line = extent(across) * channels, patch = taps * channels;
  const Walk walk = {down.count, across.count, down.stride * line, across.stride * channels,
                     across.count * filters, filters};
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    float *framed = calloc(extent(down) * line, 4), *sums = malloc(patch * filters * 4);
    long *from = grid(down.taps, line, across.taps * channels, 1), *to = grid(1, 0, patch, filters);
    for (long s = g * shape->batch; s < (g + 1) * shape->batch; s++) {
      frame(framed, x + s * down.size * across.size * channels, channels, down, across);
      multiply(framed, from, patch, gy + s * down.count * across.count * filters, WIDE, filters,
               sums, to, walk, s > g * shape->batch);
    }
    for (long c = 0; c < channels; c++)
      for (long o = 0; o < filters; o++)
        for (long tap = 0; tap < taps; tap++)
          gw[((g * filters + o) * channels + c) * taps + tap] = sums[(tap * channels + c) * filters + o];
    free(framed), free(sums), free(from), free(to);
  }
}

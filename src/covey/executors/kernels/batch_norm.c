/* Batch normalisation in training, for each client's [pixels, channels]. Sums are in double.

   The pixels are taken several at a time, as a span, so that few channels still fill the vectors.
   Each channel's figures are repeated along the span. */
#include <math.h>
#include <stdlib.h>

#define SPAN (channels * (256 / channels + 1))
#define EACH_VALUE                                                                       \
  for (long at = g * size, left = size; left > 0; at += span, left -= span)              \
    _Pragma("omp simd") for (long i = 0; i < (left < span ? left : span); i++)

static double mean_of(const double *sums, long c, long channels, long pixels) {
  double total = 0;
  for (long i = c; i < SPAN; i += channels) total += sums[i];
  return total / pixels;
}

/* `means` and `variances` are written, and the variances are biased. */
void forward(long clients, long pixels, long channels, const float *x, const float *weight,
             const float *bias, double eps, float *y, float *means, float *variances, long threads) {
  const long span = SPAN, size = pixels * channels;
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    double *sums = calloc(2 * span, 8), *squares = sums + span;
    float *mean = malloc(3 * span * 4), *scale = mean + span, *shift = scale + span;
    EACH_VALUE {
      const double value = x[at + i];
      sums[i] += value, squares[i] += value * value;
    }
    for (long c = 0, own = g * channels; c < channels; c++, own++) {
      const double centre = mean_of(sums, c, channels, pixels);
      const double variance = mean_of(squares, c, channels, pixels) - centre * centre;
      means[own] = centre, variances[own] = variance < 0 ? 0 : variance;
      const float factor = weight[own] / sqrt(variances[own] + eps);
      for (long i = c; i < span; i += channels) mean[i] = centre, scale[i] = factor, shift[i] = bias[own];
    }
    EACH_VALUE y[at + i] = (x[at + i] - mean[i]) * scale[i] + shift[i];
    free(sums), free(mean);
  }
}

void backward(long clients, long pixels, long channels, const float *x, const float *weight,
              double eps, const float *means, const float *variances, const float *gy, float *gx,
              float *gw, float *gb, long threads) {
  const long span = SPAN, size = pixels * channels;
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++) {
    double *sums = calloc(2 * span, 8), *products = sums + span;
    float *mean = malloc(4 * span * 4), *scale = mean + span, *level = scale + span, *tilt = level + span;
    for (long i = 0; i < span; i++) mean[i] = means[g * channels + i % channels];
    EACH_VALUE sums[i] += gy[at + i], products[i] += gy[at + i] * (x[at + i] - mean[i]);
    for (long c = 0, own = g * channels; c < channels; c++, own++) {
      const double inverse = 1 / sqrt(variances[own] + eps);
      const double slope = mean_of(sums, c, channels, pixels);
      const double along = mean_of(products, c, channels, pixels) * inverse;
      gb[own] = slope * pixels, gw[own] = along * pixels;
      for (long i = c; i < span; i += channels)
        scale[i] = weight[own] * inverse, level[i] = slope, tilt[i] = along * inverse;
    }
    EACH_VALUE gx[at + i] = (gy[at + i] - level[i] - (x[at + i] - mean[i]) * tilt[i]) * scale[i];
    free(sums), free(mean);
  }
}

/* A model's last linear layers and ReLUs with the cross-entropy after them, forward and backward.
   One client takes all its batches before the next begins, so its weights stay in the cache. */
#include <math.h>

#include "product.h"

enum { IGNORED = -100 };

/* Each client's values are `next` after the last one's. Without `gradient`, SGD steps them at once,
   and the rest of their gradient is decay · values − target. */
typedef struct {
  float *values, *gradient;
  const float *target;
  long next, target_next;
  double decay;
} Parameter;
typedef struct { Parameter weight, bias; long inputs, outputs, relu; } Layer;

/* The tables are [batches, clients]. A batch's gradient is multiplied by its share. */
typedef struct {
  const Layer *layers;
  long depth, clients, accumulate;
  const long *counts;
  const float *shares, *rates;
  float *losses;
} Head;

/* Four outputs for up to three samples. Meanwhile the row of weights at `soon` is fetched. */
INLINE void dots(const float *x, const int samples, const float *w, long outputs, long inputs,
                 float *y, long y_next, const float *soon) {
  const __m256i last = lanes(inputs % 8);
  const float *row[4];
  __m256 sum[3][4] = {0}, left[3];
  UNROLLED(o, 4) row[o] = w + MIN(o, outputs - 1) * inputs;
  long i = 0;
  for (; i + 8 <= inputs; i += 8) {
    __builtin_prefetch(soon + i, 0, 2);
    UNROLLED(s, samples) left[s] = _mm256_loadu_ps(x + s * inputs + i);
    UNROLLED(o, 4) {
      __m256 right = _mm256_loadu_ps(row[o] + i);
      __asm__("" : "+x"(right)); /* Or the compiler loads it again for each sample. */
      UNROLLED(s, samples) sum[s][o] += left[s] * right;
    }
  }
  UNROLLED(s, samples) {
    if (i < inputs)
      UNROLLED(o, 4)
        sum[s][o] += _mm256_maskload_ps(x + s * inputs + i, last) * _mm256_maskload_ps(row[o] + i, last);
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sum[s][0], sum[s][1]),
                                         _mm256_hadd_ps(sum[s][2], sum[s][3]));
    const __m128 totals = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    if (outputs >= 4)
      _mm_storeu_ps(y + s * y_next, totals);
    else
      _mm_maskstore_ps(y + s * y_next, _mm256_castsi256_si128(lanes(outputs)), totals);
  }
}

static void forward(const Layer *layer, long g, const float *x, long count, float *y) {
  const long inputs = layer->inputs, outputs = layer->outputs;
  for (long o = 0; o < outputs; o += 4) {
    const float *w = layer->weight.values + g * layer->weight.next + o * inputs;
    const float *soon = w + 4 * inputs;
#define DOTS(n) dots(x + s * inputs, n, w, outputs - o, inputs, y + s * outputs + o, outputs, soon), s += n
    for (long s = 0; s < count; soon += inputs)
      if (count - s == 1) DOTS(1);
      else if (count - s == 2 || count - s == 4) DOTS(2);
      else DOTS(3);
  }
  if (layer->bias.values) {
    const float *bias = layer->bias.values + g * layer->bias.next;
    for (long s = 0; s < count; s++)
#pragma omp simd
      for (long o = 0; o < outputs; o++) y[s * outputs + o] += bias[o];
  }
  if (layer->relu)
#pragma omp simd
    for (long i = 0; i < count * outputs; i++) y[i] = y[i] <= 0 ? 0 : y[i]; /* NaN stays. */
}

/* Return the mean loss, and write its gradient times `share`. */
static float cross_entropy(const float *logits, const long *labels, long count, long classes,
                           float share, float *slopes) {
  long counted = 0;
  double loss = 0;
  for (long s = 0; s < count; s++) counted += labels[s] != IGNORED;
  memset(slopes, 0, count * classes * 4);
  for (long s = 0; s < count; s++, logits += classes, slopes += classes) {
    if (labels[s] == IGNORED) continue;
    float top = logits[0];
    double total = 0;
    for (long c = 1; c < classes; c++) top = MAX(top, logits[c]);
    for (long c = 0; c < classes; c++) total += slopes[c] = expf(logits[c] - top);
    loss += log(total) - (logits[labels[s]] - top);
    const float factor = share / counted / total;
    for (long c = 0; c < classes; c++) slopes[c] *= factor;
    slopes[labels[s]] -= share / counted;
  }
  return loss / MAX(counted, 1);
}

/* Return where a client's gradient goes, after the part of a step that isn't the loss's. */
static float *destination(const Parameter *parameter, long g, long size, float rate) {
  if (parameter->gradient) return parameter->gradient + g * parameter->next;
  float *values = parameter->values + g * parameter->next;
  const float decay = parameter->decay;
  if (parameter->target) {
    const float *target = parameter->target + g * parameter->target_next;
#pragma omp simd
    for (long i = 0; i < size; i++) values[i] += rate * (target[i] - decay * values[i]);
  } else if (decay)
#pragma omp simd
    for (long i = 0; i < size; i++) values[i] -= rate * decay * values[i];
  return values;
}

/* `slopes` is the gradient of y, and is used up. That of x is written to `below`, if it is given. */
static void backward(const Layer *layer, long g, const float *x, const float *y, long count,
                     float *slopes, float *below, float rate, int add) {
  const long inputs = layer->inputs, outputs = layer->outputs;
  long *each = grid(1, 0, outputs, 1), *rows = grid(1, 0, MAX(count, outputs), inputs);
  if (layer->relu)
#pragma omp simd
    for (long i = 0; i < count * outputs; i++) slopes[i] = y[i] <= 0 ? 0 : slopes[i];
  if (below) {
    long *samples = grid(1, 0, count, outputs);
    multiply(slopes, samples, count, layer->weight.values + g * layer->weight.next, WIDE, inputs,
             below, rows, (Walk){1, outputs, 0, 1, 0, inputs}, 0);
    free(samples);
  }
  if (!layer->weight.gradient) {
    add = 1;
#pragma omp simd
    for (long i = 0; i < count * outputs; i++) slopes[i] *= -rate;
  }
  multiply(slopes, each, outputs, x, WIDE, inputs,
           destination(&layer->weight, g, inputs * outputs, rate), rows,
           (Walk){1, count, 0, outputs, 0, inputs}, add);
  if (layer->bias.values) {
    float *bias = destination(&layer->bias, g, outputs, rate);
    if (!add) memset(bias, 0, outputs * 4);
    for (long s = 0; s < count; s++)
#pragma omp simd
      for (long o = 0; o < outputs; o++) bias[o] += slopes[s * outputs + o];
  }
  free(each), free(rows);
}

/* Take some batches of some clients, from x of [clients, batches, width, inputs].
   `gx`, if given, gets the gradient of x. Return 1, with nothing done, if a label is no class. */
long train(const Head *head, long first_client, long clients, long first_batch, long batches,
           long width, const float *x, const long *labels, float *gx, long threads) {
  const Layer *layers = head->layers;
  const long depth = head->depth, inputs = layers->inputs, classes = layers[depth - 1].outputs;
  for (long i = 0; i < clients * batches * width; i++)
    if (labels[i] != IGNORED && (labels[i] < 0 || labels[i] >= classes)) return 1;
  long starts[depth + 1];
  starts[0] = 0;
  for (long l = 0; l < depth; l++) starts[l + 1] = starts[l] + (width * layers[l].outputs + 15) / 16 * 16;
#pragma omp parallel for num_threads(threads) if (threads > 1) schedule(dynamic)
  for (long client = 0; client < clients; client++) {
    const long g = first_client + client;
    float *outputs = aligned_alloc(64, 2 * starts[depth] * 4), *slopes = outputs + starts[depth];
    for (long number = first_batch; number < first_batch + batches; number++) {
      const long cell = number * head->clients + g, count = head->counts[cell];
      const long row = (client * batches + number - first_batch) * width;
      if (gx) memset(gx + (row + count) * inputs, 0, (width - count) * inputs * 4);
      if (!count) continue;
#define INPUT(l) ((l) ? outputs + starts[(l) - 1] : x + row * inputs)
      for (long l = 0; l < depth; l++) forward(layers + l, g, INPUT(l), count, outputs + starts[l]);
      head->losses[cell] = cross_entropy(INPUT(depth), labels + row, count, classes,
                                         head->shares[cell], slopes + starts[depth - 1]);
      for (long l = depth - 1; l >= 0; l--)
        backward(layers + l, g, INPUT(l), outputs + starts[l], count, slopes + starts[l],
                 l ? slopes + starts[l - 1] : gx ? gx + row * inputs : NULL,
                 layers->weight.gradient ? 0 : head->rates[cell], number % head->accumulate);
    }
    free(outputs);
  }
  return 0;
}

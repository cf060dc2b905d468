/* A model's last layers with the cross-entropy after them, forward and backward.
   One client takes all its batches before the next begins, so its weights stay in the cache. */
#include <math.h>

#include "product.h"

#define EACH(i, n) _Pragma("omp simd") for (long i = 0; i < (n); i++)

enum { IGNORED = -100 };

/* Each client's values are `next` after the last one's. Without `gradient`, SGD steps them at once,
   and the rest of their gradient is decay · values − target. */
typedef struct {
  float *values, *gradient;
  const float *target;
  long size, next, target_next;
  double decay;
} Parameter;

/* It is linear, unless it has the two passes of pooled_conv.c. */
typedef struct {
  Parameter weight, bias;
  long inputs, outputs, relu;
  void (*forward)(long, long, const float *, long, const float *, long, const float *, long, float *,
                  int *, long);
  void (*backward)(long, long, const float *, long, const float *, long, const float *, const int *,
                   float *, float *, float *, long);
} Layer;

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

static float *values_of(const Parameter *parameter, long g) {
  return parameter->values ? parameter->values + g * parameter->next : NULL;
}

static void linear(const float *x, long count, const float *weight, const float *bias, long inputs,
                   long outputs, float *y) {
  for (long o = 0; o < outputs; o += 4) {
    const float *w = weight + o * inputs, *soon = w + 4 * inputs;
#define DOTS(n) dots(x + s * inputs, n, w, outputs - o, inputs, y + s * outputs + o, outputs, soon), s += n
    for (long s = 0; s < count; soon += inputs)
      if (count - s == 1) DOTS(1);
      else if (count - s == 2 || count - s == 4) DOTS(2);
      else DOTS(3);
  }
  for (long s = 0; bias && s < count; s++) EACH(o, outputs) y[s * outputs + o] += bias[o];
}

static void forward(const Layer *layer, long g, const float *x, long count, float *y, int *won) {
  const float *weight = values_of(&layer->weight, g), *bias = values_of(&layer->bias, g);
  if (layer->forward)
    layer->forward(1, count, x, 0, weight, 0, bias, 0, y, won, 1);
  else
    linear(x, count, weight, bias, layer->inputs, layer->outputs, y);
  if (layer->relu) EACH(i, count * layer->outputs) y[i] = y[i] <= 0 ? 0 : y[i]; /* NaN stays. */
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

/* How a batch's gradient is used: stepped along at this rate, or else written out or added. */
typedef struct { float rate; int add; } Use;

/* Return where a client's gradient goes, after the part of a step that isn't the loss's. */
static float *destination(const Parameter *parameter, long g, Use use) {
  if (parameter->gradient) return parameter->gradient + g * parameter->next;
  float *values = values_of(parameter, g);
  const float decay = parameter->decay;
  if (parameter->target) {
    const float *target = parameter->target + g * parameter->target_next;
    EACH(i, parameter->size) values[i] += use.rate * (target[i] - decay * values[i]);
  } else if (decay)
    EACH(i, parameter->size) values[i] -= use.rate * decay * values[i];
  return values;
}

/* Add up some rows, times `factor`, as a parameter's gradient. */
static void deliver(const Parameter *parameter, long g, Use use, const float *rows, long count,
                    float factor) {
  if (!parameter->values) return;
  float *sum = destination(parameter, g, use);
  if (!use.add) memset(sum, 0, parameter->size * 4);
  for (long row = 0; row < count; row++)
    EACH(i, parameter->size) sum[i] += factor * rows[row * parameter->size + i];
}

/* `slopes` is the gradient of y, and is used up. That of x is written to `below`, if it is given. */
static void backward(const Layer *layer, long g, const float *x, const float *y, const int *won,
                     long count, float *slopes, float *below, Use use) {
  const long inputs = layer->inputs, outputs = layer->outputs, size = layer->weight.size;
  const float *weight = values_of(&layer->weight, g), factor = layer->weight.gradient ? 1 : -use.rate;
  if (layer->relu) EACH(i, count * outputs) slopes[i] = y[i] <= 0 ? 0 : slopes[i];
  if (layer->backward) {
    float *found = malloc((size + outputs) * 4);
    layer->backward(1, count, x, 0, weight, 0, slopes, won, below, found, found + size, 1);
    deliver(&layer->weight, g, use, found, 1, factor);
    deliver(&layer->bias, g, use, found + size, 1, factor);
    free(found);
    return;
  }
  long *each = grid(1, 0, outputs, 1), *samples = grid(1, 0, count, outputs);
  long *rows = grid(1, 0, MAX(count, outputs), inputs);
  if (below)
    multiply(slopes, samples, count, weight, WIDE, inputs, below, rows,
             (Walk){1, outputs, 0, 1, 0, inputs}, 0);
  EACH(i, count * outputs) slopes[i] *= factor;
  multiply(slopes, each, outputs, x, WIDE, inputs, destination(&layer->weight, g, use), rows,
           (Walk){1, count, 0, outputs, 0, inputs}, use.add);
  deliver(&layer->bias, g, use, slopes, count, 1);
  free(each), free(samples), free(rows);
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
    float *outputs = aligned_alloc(64, 3 * starts[depth] * 4), *slopes = outputs + starts[depth];
    int *won = (int *)(slopes + starts[depth]);
    for (long number = first_batch; number < first_batch + batches; number++) {
      const long cell = number * head->clients + g, count = head->counts[cell];
      const long row = (client * batches + number - first_batch) * width;
      if (gx) memset(gx + (row + count) * inputs, 0, (width - count) * inputs * 4);
      if (!count) continue;
#define INPUT(l) ((l) ? outputs + starts[(l) - 1] : x + row * inputs)
      for (long l = 0; l < depth; l++)
        forward(layers + l, g, INPUT(l), count, outputs + starts[l], won + starts[l]);
      head->losses[cell] = cross_entropy(INPUT(depth), labels + row, count, classes,
                                         head->shares[cell], slopes + starts[depth - 1]);
      const Use use = layers->weight.gradient ? (Use){0, number % head->accumulate != 0}
                                              : (Use){head->rates[cell], 1};
      for (long l = depth - 1; l >= 0; l--)
        backward(layers + l, g, INPUT(l), outputs + starts[l], won + starts[l], count,
                 slopes + starts[l], l ? slopes + starts[l - 1] : gx ? gx + row * inputs : NULL, use);
    }
    free(outputs);
  }
  return 0;
}

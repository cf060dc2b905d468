/* A matrix product whose left rows may start anywhere, so that a patch of an image can be a row. */
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)

enum { TALL = 6, WIDE = 16 }; /* A tile's sums fill 12 of AVX2's 16 registers. */

/* A sum runs over `lines` lines of `count` terms. Each matrix has its steps to the next of both. */
typedef struct { long lines, count, a_line, a_term, b_line, b_term; } Walk;

/* Flags for the first `count` lanes. */
INLINE __m256i lanes(long count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE void tile(const float *a, const long *from, long rows, const float *b, long columns,
                 float *c, const long *to, Walk walk, int add, const int whole) {
  const __m256i real[2] = {lanes(columns), lanes(columns - 8)};
  const float *row[TALL];
  __m256 sum[TALL][2];
  UNROLLED(r, TALL) row[r] = a + from[MIN(r, rows - 1)], sum[r][0] = sum[r][1] = (__m256){0};
  for (long line = 0; line < walk.lines; line++) {
    const float *at = b + line * walk.b_line;
    for (long n = walk.count, i = line * walk.a_line; n; n--, i += walk.a_term, at += walk.b_term) {
      __m256 right[2];
      UNROLLED(v, 2)
        right[v] = whole ? _mm256_loadu_ps(at + 8 * v) : _mm256_maskload_ps(at + 8 * v, real[v]);
      UNROLLED(r, TALL) UNROLLED(v, 2) sum[r][v] += row[r][i] * right[v];
    }
  }
  UNROLLED(r, TALL) UNROLLED(v, 2) {
    if (r >= rows || (!whole && columns <= 8 * v)) continue;
    float *place = c + to[r] + 8 * v;
    const int full = whole || columns >= 8 * v + 8;
    if (add) sum[r][v] += full ? _mm256_loadu_ps(place) : _mm256_maskload_ps(place, real[v]);
    if (full)
      _mm256_storeu_ps(place, sum[r][v]);
    else
      _mm256_maskstore_ps(place, real[v], sum[r][v]);
  }
}

/* Set c = a · b, or add it. Row r of a starts at from[r], and that of c at to[r].
   Each WIDE columns of b start `b_tile` after the last. */
static void multiply(const float *a, const long *from, long rows, const float *b, long b_tile,
                     long columns, float *c, const long *to, Walk walk, int add) {
  for (long r = 0; r < rows; r += TALL) {
    const float *right = b;
    long done = 0;
    for (; done + WIDE <= columns; done += WIDE, right += b_tile)
      tile(a, from + r, rows - r, right, WIDE, c + done, to + r, walk, add, 1);
    if (done < columns) tile(a, from + r, rows - r, right, columns - done, c + done, to + r, walk, add, 0);
  }
}

/* List the places of a grid, line by line. The caller frees them. */
static long *grid(long lines, long line, long count, long step) {
  long *places = malloc((lines * count + 1) * sizeof(long));
  for (long i = 0; i < lines; i++)
    for (long j = 0; j < count; j++) places[i * count + j] = i * line + j * step;
  return places;
}

/* Matrix products with few rows, one for each client. They read each weight once, in place,
   where a BLAS would first copy it into panels. Every row is contiguous. */
#include <immintrin.h>

#ifdef __AVX512F__
#define LANES 16
typedef __m512 vec;
typedef __mmask16 mask;
#define FIRST(n) ((mask)((n) >= 16 ? 0xFFFF : (n) <= 0 ? 0 : (1 << (n)) - 1))
#define LOAD _mm512_loadu_ps
#define STORE _mm512_storeu_ps
#define SPLAT _mm512_set1_ps
#define LOAD_SOME(p, m) _mm512_maskz_loadu_ps(m, p)
#define STORE_SOME(p, m, v) _mm512_mask_storeu_ps(p, m, v)
#define HALVED(v) (_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1))
#else
#define LANES 8
typedef __m256 vec;
typedef __m256i mask;
#define FIRST(n) _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD _mm256_loadu_ps
#define STORE _mm256_storeu_ps
#define SPLAT _mm256_set1_ps
#define LOAD_SOME(p, m) _mm256_maskload_ps(p, m)
#define STORE_SOME(p, m, v) _mm256_maskstore_ps(p, m, v)
#define HALVED(v) (v)
#endif

#define ROWS 5 /* With two vectors each: ten sums in flight, which hides the latency of an FMA. */
#define EACH_ROW _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; r++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

/* c[m, n] = a[m, k] · b[n, k]ᵀ + bias[n]. The `_next` arguments are strides between clients. */
void dots(long clients, long m, long n, long k, const float *a, long a_next, const float *b,
          long b_next, const float *bias, long bias_next, float *c, long threads) {
  const long block = 16, whole = k - k % LANES;
  const mask tail = FIRST(k - whole);
#pragma omp parallel for collapse(2) num_threads(threads) if (threads > 1)
  for (long g = 0; g < clients; g++)
    for (long first = 0; first < n; first += block)
      for (long i = 0; i < m; i += ROWS) {
        const float *row[ROWS]; /* Past the last row, that one is repeated and not stored. */
        EACH_ROW row[r] = a + g * a_next + MIN(i + r, m - 1) * k;
        for (long j = first; j < MIN(first + block, n); j += 2) {
          const float *b0 = b + g * b_next + j * k, *b1 = j + 1 < n ? b0 + k : b0;
          vec s0[ROWS], s1[ROWS];
          EACH_ROW s0[r] = s1[r] = SPLAT(0);
          for (long p = 0; p < whole; p += LANES) {
            vec w0 = LOAD(b0 + p), w1 = LOAD(b1 + p);
            __builtin_prefetch(b1 + k + 2 * p);
            EACH_ROW {
              vec x = LOAD(row[r] + p);
              __asm__("" : "+v"(x)); /* Or the compiler loads it twice. */
              s0[r] += x * w0, s1[r] += x * w1;
            }
          }
          if (whole < k) {
            vec w0 = LOAD_SOME(b0 + whole, tail), w1 = LOAD_SOME(b1 + whole, tail);
            EACH_ROW {
              vec x = LOAD_SOME(row[r] + whole, tail);
              s0[r] += x * w0, s1[r] += x * w1;
            }
          }
          const float *own = bias ? bias + g * bias_next + j : 0;
          const float add0 = own ? own[0] : 0, add1 = own && j + 1 < n ? own[1] : 0;
          EACH_ROW if (i + r < m) {
            __m256 pairs = _mm256_hadd_ps(HALVED(s0[r]), HALVED(s1[r]));
            __m128 four = _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
            __m128 two = _mm_hadd_ps(four, four);
            float *out = c + (g * m + i + r) * n + j;
            out[0] = two[0] + add0;
            if (j + 1 < n) out[1] = two[1] + add1;
          }
        }
      }
}

typedef struct {
  long m, n, k, a_row, a_column;
  float alpha, beta, gamma;
} Shape;

INLINE void tile(const Shape *s, const float *a, const float *b, float *c, const float *d, long i,
                 long j, const int ragged) {
  const long n = s->n, step = s->a_column;
  const mask m0 = FIRST(n - j), m1 = FIRST(n - j - LANES);
#define GET(p, m) (ragged ? LOAD_SOME(p, m) : LOAD(p))
  const float *row[ROWS];
  vec s0[ROWS], s1[ROWS];
  EACH_ROW row[r] = a + MIN(i + r, s->m - 1) * s->a_row, s0[r] = s1[r] = SPLAT(0);
  b += j;
  for (long p = 0, end = s->k * step; p < end; p += step, b += n) {
    vec w0 = GET(b, m0), w1 = GET(b + LANES, m1);
    EACH_ROW {
      vec x = SPLAT(row[r][p]);
      s0[r] += x * w0, s1[r] += x * w1;
    }
  }
  const vec alpha = SPLAT(s->alpha), beta = SPLAT(s->beta), gamma = SPLAT(s->gamma);
  const int keeps = s->beta != 0;
  EACH_ROW if (i + r < s->m) {
    const long at = (i + r) * n + j;
    vec v0 = alpha * s0[r], v1 = alpha * s1[r];
    if (d) v0 += gamma * GET(d + at, m0), v1 += gamma * GET(d + at + LANES, m1);
    if (keeps) v0 += beta * GET(c + at, m0), v1 += beta * GET(c + at + LANES, m1);
    if (ragged) STORE_SOME(c + at, m0, v0), STORE_SOME(c + at + LANES, m1, v1);
    else STORE(c + at, v0), STORE(c + at + LANES, v1);
  }
}

/* c[m, n] = alpha · a[m, k] · b[k, n] + beta · c + gamma · d. `a` may have any strides above 0. */
void sums(long clients, long m, long n, long k, const float *a, long a_next, long a_row,
          long a_column, const float *b, long b_next, float *c, long c_next, const float *d,
          long d_next, float alpha, float beta, float gamma, long threads) {
  const Shape s = {m, n, k, a_row, a_column, alpha, beta, gamma};
  /* Walk so that the larger of b and c is read once, in order. */
  const long band = m > k ? ROWS : m, whole = n - n % (2 * LANES);
#pragma omp parallel for collapse(2) num_threads(threads) if (threads > 1) firstprivate(s)
  for (long g = 0; g < clients; g++)
    for (long top = 0; top < m; top += band) {
      const float *ag = a + g * a_next, *bg = b + g * b_next, *dg = d ? d + g * d_next : 0;
      const long bottom = MIN(top + band, m);
      for (long j = 0; j < whole; j += 2 * LANES)
        for (long i = top; i < bottom; i += ROWS) tile(&s, ag, bg, c + g * c_next, dg, i, j, 0);
      if (whole < n)
        for (long i = top; i < bottom; i += ROWS) tile(&s, ag, bg, c + g * c_next, dg, i, whole, 1);
    }
}

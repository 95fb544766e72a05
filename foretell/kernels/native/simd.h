/* Vector operations that compile to AVX-512 or AVX2, and the integer microkernel that every matmul uses. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* A tile is TILE_ROWS x TILE_VECS accumulators: as many as the registers hold beside the operands. */
#define TILE_ROWS 6
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#define TILE_VECS 4
#define LOCALITY 2 /* prefetch to L2: a panel this wide outgrows L1 */
#define SIMD(name) _mm512_##name
typedef __m512i raw;
#if defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#endif
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define TILE_VECS 2
#define LOCALITY 3
#define SIMD(name) _mm256_##name
typedef __m256i raw;
#if defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif
#else
#error "the processor has no AVX2"
#endif
#define PANEL (LANES * TILE_VECS) /* columns of a tile */
#define ZERO_POINT 128 /* of int8 activations, as in torch/linear.py */

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));

INLINE vf load(const float *p) { return SIMD(loadu_ps)(p); }
INLINE void store(float *p, vf v) { SIMD(storeu_ps)(p, v); }
INLINE vi load_int(const void *p) { vi v; memcpy(&v, p, sizeof v); return v; }
INLINE vi splat_group(const void *p) { int32_t x; memcpy(&x, p, 4); return (vi)SIMD(set1_epi32)(x); }
INLINE vf splat(float x) { return SIMD(set1_ps)(x); }
INLINE vf fmadd(vf a, vf b, vf c) { return SIMD(fmadd_ps)(a, b, c); }
INLINE vf vmax(vf a, vf b) { return SIMD(max_ps)(a, b); }
INLINE vf vmin(vf a, vf b) { return SIMD(min_ps)(a, b); }
INLINE vf vabs(vf a) { return (vf)((vi)a & 0x7fffffff); }
INLINE vf to_float(vi a) { return SIMD(cvtepi32_ps)((raw)a); }
INLINE vi to_int(vf a) { return (vi)SIMD(cvtps_epi32)(a); }

#if LANES == 16
#define IOTA ((vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
INLINE vf permute(vf a, vi index) { return _mm512_permutexvar_ps((raw)index, a); }
INLINE vf load_half(const uint16_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }
INLINE void store_half(uint16_t *p, vf v) { _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(v, 0)); }
INLINE void store_shorts(int16_t *p, vi v) { _mm256_storeu_si256((void *)p, _mm512_cvtepi32_epi16((raw)v)); }
INLINE void store_bytes(uint8_t *p, vi v) { _mm_storeu_si128((void *)p, _mm512_cvtepi32_epi8((raw)v)); }
/* The sums of neighbouring lanes: a's, then b's. */
INLINE vf pair_sums(vf a, vf b) {
    return _mm512_permutex2var_ps(a, (raw)(IOTA * 2), b) + _mm512_permutex2var_ps(a, (raw)(IOTA * 2 + 1), b);
}
#else
#define IOTA ((vi){0, 1, 2, 3, 4, 5, 6, 7})
INLINE vf permute(vf a, vi index) { return _mm256_permutevar8x32_ps(a, (raw)index); }
INLINE vf load_half(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p)); }
INLINE void store_half(uint16_t *p, vf v) { _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, 0)); }
INLINE __m128i shorts(vi v) {
    return _mm_packs_epi32(_mm256_castsi256_si128((raw)v), _mm256_extracti128_si256((raw)v, 1));
}
INLINE void store_shorts(int16_t *p, vi v) { _mm_storeu_si128((void *)p, shorts(v)); }
INLINE void store_bytes(uint8_t *p, vi v) {
    _mm_storel_epi64((void *)p, _mm_packus_epi16(shorts(v), shorts(v)));
}
INLINE vf pair_sums(vf a, vf b) { return (vf)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xd8); }
#endif

INLINE float sum_lanes(vf v) {
    UNROLL for (int step = LANES / 2; step; step /= 2) v += permute(v, IOTA ^ step);
    return v[0];
}

INLINE float max_lanes(vf v) {
    UNROLL for (int step = LANES / 2; step; step /= 2) v = vmax(v, permute(v, IOTA ^ step));
    return v[0];
}

/* The largest of `length` values, a multiple of LANES. Four maxima run side by side, hiding their latency. */
INLINE float max_row(const float *x, long length) {
    vf maxes[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    for (long i = 0; i < length; i += 4 * LANES) UNROLL for (int v = 0; v < 4; v++)
        maxes[v] = vmax(maxes[v], load(x + MIN(i + v * LANES, length - LANES)));
    return max_lanes(vmax(vmax(maxes[0], maxes[1]), vmax(maxes[2], maxes[3])));
}

#define LOG2E 1.44269504f

/* 2^x for x < 127, within 4e-6 of its value. Exactly 0 from -127 down, so masked keys add nothing. */
INLINE vf vexp2(vf x) {
    x = vmax(x, splat(-127.0f));
    vi integer = to_int(x);
    vf f = x - to_float(integer);
    vf p = fmadd(splat(9.6007680e-3f), f, splat(5.5916952e-2f));
    p = fmadd(fmadd(fmadd(p, f, splat(2.4023718e-1f)), f, splat(6.9312197e-1f)), f, splat(1.0f));
    return p * (vf)((integer + 127) << 23);
}

/* Adds to each lane the products of its four unsigned and four signed bytes, or of its two shorts.
 * Without VNNI each pair of bytes passes through a saturating 16-bit sum, so the weights must be quantised
 * with `limit_pair_sums` (see torch/linear.py). */
#ifdef VNNI
#define HAS_VNNI 1
INLINE vi dot_bytes(vi sum, vi a, vi b) { return (vi)VNNI(dpbusd)((raw)sum, (raw)a, (raw)b); }
INLINE vi dot_shorts(vi sum, vi a, vi b) { return (vi)VNNI(dpwssd)((raw)sum, (raw)a, (raw)b); }
#else
#define HAS_VNNI 0
INLINE vi dot_shorts(vi sum, vi a, vi b) { return sum + (vi)SIMD(madd_epi16)((raw)a, (raw)b); }
INLINE vi dot_bytes(vi sum, vi a, vi b) {
    return dot_shorts(sum, (vi)SIMD(maddubs_epi16)((raw)a, (raw)b), (vi)SIMD(set1_epi16)(1));
}
#endif

/* out[rows][PANEL] = a[rows][steps] x b[steps][PANEL], where every element is a 32-bit group of bytes or
 * shorts. Each step also prefetches `prefetch_step` bytes from `prefetch`, so that the next panel arrives
 * while this one is multiplied. `rows` and `bytes` must be constants, so that the sums stay in registers. */
INLINE void matmul_tile(int rows, int bytes, const char *a, long stride, const char *b, long steps,
                        const char *prefetch, int prefetch_step, vi *out) {
    vi sums[TILE_ROWS][TILE_VECS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = (vi){0};
    for (long step = 0; step < steps; step++, a += 4, b += PANEL * 4, prefetch += prefetch_step) {
        vi columns[TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = load_int(b + v * sizeof(vi));
        if (bytes) __builtin_prefetch(prefetch, 0, LOCALITY);
        if (bytes && prefetch_step > 64) {
            UNROLL for (int line = 1; line < PANEL / 16; line++)
                __builtin_prefetch(prefetch + line * 64, 0, LOCALITY);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vi row = splat_group(a + r * stride);
            UNROLL for (int v = 0; v < TILE_VECS; v++) {
                vi sum = bytes ? dot_bytes(sums[r][v], row, columns[v])
                               : dot_shorts(sums[r][v], row, columns[v]);
                __asm__("" : "+v"(sum)); /* GCC otherwise copies every sum between registers on each step */
                sums[r][v] = sum;
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECS; v++) out[r * TILE_VECS + v] = sums[r][v];
}

/* Runs the statement with `name` as a compile-time constant equal to `count`, which is 1 to `limit` <= 6. */
#define CONSTANT_CASE(value, name, limit, ...) \
    case value: if (value <= limit) { enum { name = MIN(value, limit) }; __VA_ARGS__; } break;
#define WITH_CONSTANT(name, count, limit, ...)                                                   \
    switch (count) {                                                                            \
        CONSTANT_CASE(1, name, limit, __VA_ARGS__) CONSTANT_CASE(2, name, limit, __VA_ARGS__)     \
        CONSTANT_CASE(3, name, limit, __VA_ARGS__) CONSTANT_CASE(4, name, limit, __VA_ARGS__)     \
        CONSTANT_CASE(5, name, limit, __VA_ARGS__) CONSTANT_CASE(6, name, limit, __VA_ARGS__)     \
    }

/* Cache-line aligned memory for the length of one call. */
INLINE void *scratch(size_t bytes) {
    void *memory = aligned_alloc(64, CEIL_DIV(bytes, 64) * 64);
    if (!memory) abort();
    return memory;
}

/* Runs task(context, i) for every i below count, on at most `threads` threads, the caller's among them. */
typedef void Task(const void *context, long index);
void parallel_for(Task *task, const void *context, long count, int threads);

/* The kernels that recurrent_draft.c calls. */
typedef struct Layer Layer;
typedef struct {
    double temperature;
    long top_k, vocab_size;
} SamplingParams;
void linear(const Layer *layer, const float *x, long stride, long rows, const float *residual, float *out,
            int threads);
void sample_draft(const float *logits, const SamplingParams *params, long key, int32_t *token, float *p);

/* The int8 microkernel for many rows without VNNI. It accumulates in 16 bits wherever that is exact.
 *
 * Without VNNI `dot_bytes` takes three instructions, as it widens every product. Here a 16-bit lane adds up
 * its 16 products from a chunk of 32 inputs, and is widened once. The additions wrap around, so only the
 * total must fit. By Cauchy-Schwarz it does if the norms of those activations and weights multiply to less
 * than 2^15, and after the rotation most do. The other chunks go to `matmul_tile`, so the result is always
 * that of 32-bit accumulation. FBGEMM's acc16 differs: it saturates. */
#pragma once
#include "simd.h"

#define CHUNK 32 /* inputs */

typedef uint16_t vs __attribute__((vector_size(LANES * 4)));

typedef struct {
    vs sums[TILE_VECS]; /* of each lane's weights */
    long norm;          /* the largest squared norm of a lane's weights */
} WeightChunk;

INLINE vs pair_products(raw a, raw b) { return (vs)SIMD(maddubs_epi16)(a, b); }
INLINE vi widen(vs sums) { return (vi)SIMD(madd_epi16)((raw)sums, SIMD(set1_epi16)(1)); }

/* A sum of squares that has saturated may be of any size. */
INLINE long unless_saturated(int norm) { return norm < UINT16_MAX ? norm : INT32_MAX; }

/* Raises each chunk's entry in `norms` to the squared norm of the activations that meet one lane. */
INLINE void bound_activations(const uint8_t *row, long depth, int32_t *norms) {
    for (long chunk = 0; chunk < depth / CHUNK; chunk++) {
        __m256i bytes = _mm256_loadu_si256((const void *)(row + chunk * CHUNK));
        __m256i sizes = _mm256_abs_epi8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)));
        __m256i squares = _mm256_maddubs_epi16(sizes, sizes);
        __m128i sum = _mm_adds_epu16(_mm256_castsi256_si128(squares), _mm256_extracti128_si256(squares, 1));
        sum = _mm_adds_epu16(sum, _mm_srli_si128(sum, 8));
        sum = _mm_adds_epu16(sum, _mm_srli_si128(sum, 4));
        int32_t norm = unless_saturated(MAX(_mm_extract_epi16(sum, 0), _mm_extract_epi16(sum, 1)));
        norms[chunk] = MAX(norms[chunk], norm);
    }
}

INLINE void bound_weights(const char *panel, long depth, WeightChunk *chunks) {
    for (WeightChunk *chunk = chunks; chunk < chunks + depth / CHUNK; chunk++, panel += CHUNK * PANEL) {
        raw norms = {0};
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            vs sum = {0};
            raw squares = {0};
            UNROLL for (int step = 0; step < CHUNK / 4; step++) {
                raw weights = (raw)load_int(panel + (step * TILE_VECS + v) * sizeof(vi));
                raw sizes = SIMD(abs_epi8)(weights);
                sum += pair_products(SIMD(set1_epi8)(1), weights);
                squares = SIMD(adds_epu16)(squares, (raw)pair_products(sizes, sizes));
            }
            chunk->sums[v] = sum, norms = SIMD(max_epu16)(norms, squares);
        }
        vi halves = (vi)SIMD(max_epu16)(norms, SIMD(srli_epi32)(norms, 16)) & UINT16_MAX;
        chunk->norm = unless_saturated(max_lanes(to_float(halves)));
    }
}

/* As `matmul_tile` on bytes, but it adds to `out`, and leaves the activations' zero point out of the sums. */
INLINE void matmul_tile_acc16(int rows, const char *a, long stride, const int32_t *norms, const char *b,
                              const WeightChunk *chunks, long depth, const char *prefetch, int prefetch_step,
                              vi *out) {
    for (long chunk = 0; chunk < depth / CHUNK; chunk++, prefetch += CHUNK / 4 * prefetch_step) {
        const char *x = a + chunk * CHUNK, *w = b + chunk * CHUNK * PANEL;
        if (norms[chunk] * chunks[chunk].norm >= 1L << 30) {
            vi wide[TILE_ROWS * TILE_VECS];
            matmul_tile(rows, 1, x, stride, w, CHUNK / 4, prefetch, prefetch_step, wide);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
                out[r * TILE_VECS + v] += wide[r * TILE_VECS + v] - widen(chunks[chunk].sums[v]) * ZERO_POINT;
            continue;
        }
        vs sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
            sums[r][v] = chunks[chunk].sums[v] * (uint16_t)-ZERO_POINT;
        _Pragma("GCC unroll 2") for (int step = 0; step < CHUNK / 4; step++) {
            vi columns[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                columns[v] = load_int(w + (step * TILE_VECS + v) * sizeof(vi));
            __builtin_prefetch(prefetch + step * prefetch_step, 0, LOCALITY);
            UNROLL for (int r = 0; r < rows; r++) {
                vi row = splat_group(x + r * stride + step * 4);
                UNROLL for (int v = 0; v < TILE_VECS; v++) {
                    vs sum = sums[r][v] + pair_products((raw)row, (raw)columns[v]);
                    __asm__("" : "+v"(sum)); /* as in `matmul_tile` */
                    sums[r][v] = sum;
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) out[r * TILE_VECS + v] += widen(sums[r][v]);
        __asm__("" ::: "memory"); /* `out` must stay in memory, as the 16-bit sums need the registers */
    }
}

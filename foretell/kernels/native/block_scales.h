/* The int8 microkernel for layers in which every 64 inputs have their own scales, as in llama.cpp's Q8_0.
 *
 * Here the weights are the unsigned bytes, and the activations the signed ones. The zero point's share of a
 * sum then depends on the activations alone, so it need not be stored for every block of weights. */
#pragma once
#include "simd.h"

#define BLOCK_SIZE 64
#define BLOCK_VECS (BLOCK_SIZE / LANES)

/* Integer sums start from the bits of this float. Below 2^22 they then are floats, with no conversion. */
#define FLOAT_BIAS 0x1.8p23f

/* One block of one row of activations. A sum `s`, read as a float, stands for `s * scale + shift`. */
typedef struct {
    float scale, shift;
} BlockScale;

INLINE vf load_unsigned_bytes(const uint8_t *p) {
#if LANES == 16
    return to_float((vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)p)));
#else
    return to_float((vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p)));
#endif
}

/* Writes a block as signed bytes. Without VNNI, no pair sums to more than 128, so no product saturates. */
INLINE BlockScale quantize_block(const vf *v, uint8_t *out) {
    vf absmax = splat(1e-20f), sum = {0};
    UNROLL for (int i = 0; i < BLOCK_VECS; i++) {
        absmax = vmax(absmax, vabs(v[i]));
        if (!HAS_VNNI) absmax = vmax(absmax, vabs(v[i] + permute(v[i], IOTA ^ 1)));
    }
    float scale = max_lanes(absmax) * (1.0f / INT8_MAX), step = 1 / scale;
    UNROLL for (int i = 0; i < BLOCK_VECS; i++) {
        vi rounded = to_int(v[i] * step);
        store_bytes(out + i * LANES, rounded & 0xff), sum += to_float(rounded);
    }
    return (BlockScale){scale, -(FLOAT_BIAS + ZERO_POINT * sum_lanes(sum)) * scale};
}

#define PAGE 4096
#define PAGES 8         /* are fetched side by side */
#define STREAM_BLOCKS 3 /* make one tile's turn at the weights */
#define STREAM_TILES (LANES == 16 && HAS_VNNI ? 4 : 1) /* With more, arithmetic takes longer than memory. */
#define STREAM_AHEAD(across_pages) ((across_pages ? PAGES : 1) * PAGE + STREAM_BLOCKS * BLOCK_SIZE * PANEL)

/* Prefetches the `bytes` at `at`, or as many nearby. With few tiles the wait for memory decides.
 * `across_pages` fetches each aligned run of pages out of order: a line from each page in turn. Intel's own
 * prefetcher follows each page apart, so more lines are then on their way at once. On AMD that order is a
 * third slower than the plain one. */
INLINE void prefetch_weights(const char *at, int bytes, int across_pages) {
    uintptr_t offset = (uintptr_t)at % (PAGES * PAGE), line = offset / 64, page = line % PAGES;
    const char *first = at - offset + line / PAGES * 64;
    if (!across_pages) {
        UNROLL for (int i = 0; i < PANEL * 4; i += 64) if (i < bytes) __builtin_prefetch(at + i);
    } else if (PANEL * 4 > 128 && bytes > 128) {
        UNROLL for (int i = 0; i < 4; i++) __builtin_prefetch(first + (page / 4 * 4 + i) * PAGE, 0, 2);
    } else if (PANEL * 4 > 64 && bytes > 64) {
        UNROLL for (int i = 0; i < 2; i++) __builtin_prefetch(first + (page / 2 * 2 + i) * PAGE, 0, 2);
    } else if (bytes * STREAM_TILES >= PANEL * 4) __builtin_prefetch(first + page * PAGE, 0, 2);
    else __builtin_prefetch(at, 0, LOCALITY);
}

/* As `matmul_tile` on bytes, but it adds the products of `count` blocks to fp32 totals.
 * a_scales: [rows][blocks]; b_scales: [blocks][PANEL]. All pointers are at the first block to add. */
INLINE void matmul_tile_blocks(int rows, const char *a, long stride, const BlockScale *a_scales,
                               const char *b, const uint8_t *b_scales, long blocks, long count,
                               const char *prefetch, int prefetch_step, int across_pages, vf *out) {
    for (long block = 0; block < count; block++, b_scales += PANEL) {
        vi sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = (vi)splat(FLOAT_BIAS);
        __builtin_prefetch(b_scales + blocks * PANEL, 0, LOCALITY);
        _Pragma("GCC unroll 2") for (int step = 0; step < BLOCK_SIZE / 4; step++) {
            vi columns[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = load_int(b + v * sizeof(vi));
            prefetch_weights(prefetch, prefetch_step, across_pages);
            UNROLL for (int r = 0; r < rows; r++) {
                vi row = splat_group(a + r * stride);
                UNROLL for (int v = 0; v < TILE_VECS; v++) {
                    vi sum = dot_bytes(sums[r][v], columns[v], row);
                    __asm__("" : "+v"(sum)); /* as in `matmul_tile` */
                    sums[r][v] = sum;
                }
            }
            a += 4, b += PANEL * 4, prefetch += prefetch_step;
        }
        vf column_scales[TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            column_scales[v] = load_unsigned_bytes(b_scales + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vf scale = splat(a_scales[r * blocks + block].scale);
            vf shift = splat(a_scales[r * blocks + block].shift);
            UNROLL for (int v = 0; v < TILE_VECS; v++) {
                vf *total = out + r * TILE_VECS + v;
                *total = fmadd(fmadd((vf)sums[r][v], scale, shift), column_scales[v], *total);
            }
        }
        __asm__("" ::: "memory"); /* `out` must stay in memory, as the integer sums need the registers */
    }
}

/* What the attention kernels offer to the kernels that run whole layers. */
#pragma once
#include "simd.h"

/* The vector at `d` of a head of `dim` values, an even number. Lanes past its end are zero when loaded, and
 * their memory is never touched. */
#define IS_WHOLE(d, dim) ((dim) % PANEL == 0 || (d) + LANES <= (dim))
#if LANES == 16
#define HEAD_MASK(d, dim) _mm512_movepi32_mask((raw)(IOTA < (int)((dim) - (d))))
#endif

INLINE vf load_head(const float *head, long d, long dim) {
    if (IS_WHOLE(d, dim)) return load(head + d);
#if LANES == 16
    return _mm512_maskz_loadu_ps(HEAD_MASK(d, dim), head + d);
#else
    return _mm256_maskload_ps(head + d, (raw)(IOTA < (int)(dim - d)));
#endif
}

INLINE vf load_half_head(const uint16_t *head, long d, long dim) {
    if (IS_WHOLE(d, dim)) return load_half(head + d);
#if LANES == 16
    return _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_maskz_loadu_epi16(HEAD_MASK(d, dim), head + d)));
#else
    __m128i pairs = _mm256_castsi256_si128((raw)(IOTA * 2 < (int)(dim - d)));
    return _mm256_cvtph_ps(_mm_maskload_epi32((const int *)(head + d), pairs));
#endif
}

INLINE void store_head(float *head, long d, long dim, vf v) {
    if (IS_WHOLE(d, dim)) store(head + d, v);
    else for (long i = d; i < dim; i++) head[i] = v[i - d];
}

INLINE void store_half_head(uint16_t *head, long d, long dim, vf v) {
    if (IS_WHOLE(d, dim)) store_half(head + d, v);
    else for (long i = d; i < dim; i++) head[i] = _cvtss_sh(v[i - d], 0);
}

/* The tables of torch/conformer.py, in whole panels. Entry `centre + j - i` is for query i and key j. */
typedef struct {
    const int32_t *keys; /* [heads][padded / PANEL][dim / 2][PANEL] pairs of 16-bit integers */
    const float *scales; /* [heads], of the keys */
    const float *bias;   /* [heads][padded] */
    long padded, centre;
} RelativePositions;

/* qkv: [length][3][heads][dim]; out: [length][heads * dim]. */
void relative_attention(const float *qkv, long length, long heads, long dim,
                        const RelativePositions *positions, float *out, int threads);

typedef struct {
    const float *q, *k, *v; /* [nodes][stride], with contiguous heads; k and v are NULL for cross-attention */
    long q_stride, kv_stride;
    uint16_t *cache; /* [2][kv_heads][capacity][dim] */
    long capacity, heads, kv_heads, dim;
    const int32_t *spans; /* [requests][4]: first row of q, nodes, first cache row, prefix length */
    long requests;
    const int32_t *parents; /* [nodes], within the request; -1 at the root */
    const float *key_bias;  /* [capacity] or NULL */
    float *out;             /* [nodes][heads * dim] */
    long skipped; /* nodes of a growing tree that are cached already, and have no rows in q, k, v or out */
} TreeAttention;

void attend_trees(const TreeAttention *args, int threads);
void tree_attention(const float *q, long q_stride, const float *k, const float *v, long kv_stride,
                    uint16_t *cache, long capacity, long heads, long kv_heads, long dim, const int32_t *spans,
                    long requests, const int32_t *parents, const float *key_bias, float *out, int threads);

/* Multiplies two arrays of complex numbers, in place. `size` counts floats. */
INLINE void apply_rope(float *x, const float *freqs_cis, long size) {
    for (long i = 0; i < size; i += LANES) {
        vf pairs = load_head(x, i, size), turn = load_head(freqs_cis, i, size);
        vf sines = permute(turn, IOTA | 1) * to_float((IOTA & 1) * 2 - 1);
        store_head(x, i, size, pairs * permute(turn, IOTA & ~1) + permute(pairs, IOTA ^ 1) * sines);
    }
}

/* `weight` may be NULL, and `out` may be `x`. */
INLINE void rms_norm(const float *x, const float *weight, long size, float eps, float *out) {
    vf squares = {0};
    for (long i = 0; i < size; i += LANES)
        squares = fmadd(load_head(x, i, size), load_head(x, i, size), squares);
    float inverse = 1 / sqrtf(sum_lanes(squares) / size + eps);
    for (long i = 0; i < size; i += LANES)
        store_head(out, i, size,
                   load_head(x, i, size) * inverse * (weight ? load_head(weight, i, size) : splat(1)));
}

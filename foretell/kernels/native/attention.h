/* What dense_attention.c offers to conformer.c. */
#pragma once
#include "simd.h"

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

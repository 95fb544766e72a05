/* Unmasked attention for encoders. Both products run on 16-bit integers, at twice the rate of fp32 and with
 * errors far below those of the int8 layers around them.
 *
 * As in FlashAttention, a block of queries meets the keys one chunk at a time, with a running softmax. So a
 * chunk's keys, values and scores stay in the first-level cache. No query affects another's result. */
#include "attention.h"

#define BLOCK_ROWS (8 * TILE_ROWS)
#define CHUNK 128
#define VALUE_MAX 2000.0f
#define WEIGHT_BITS 13 /* CHUNK weights of this size, times VALUE_MAX, are just inside an int32 */

typedef struct {
    const float *q, *k, *v; /* [rows or length][stride], with contiguous heads */
    const float *bias;      /* [padded], in base 2; minus infinity past `length` */
    long q_stride, kv_stride, rows, length, padded, heads, blocks;
    long head_dim, dim; /* dim is head_dim in whole panels. The copies below are padded with zeros. */
    int32_t *keys;   /* [heads][padded / PANEL][dim / 2][PANEL] pairs of neighbouring dimensions */
    int32_t *values; /* [heads][dim / PANEL][padded / 2][PANEL] pairs of positions that are LANES apart */
    float *scales;   /* [heads][dim + 1]: one for each dimension of the values, then one for the keys */
    float *out;      /* [rows][heads * dim] */
    const RelativePositions *positions; /* or NULL */
} AttentionArgs;

/* The largest magnitude at which `dim` products still fit an int32. */
INLINE float operand_max(long dim) { return floorf(sqrtf(2.1e9f / dim)); }

/* Quantises one head's keys and values to 16 bits, in the layout that `matmul_tile` reads. */
static void pack_head(const void *context, long head) {
    const AttentionArgs *args = context;
    long dim = args->dim, padded = args->padded, stride = args->kv_stride, last = args->length - 1;
    long size = args->head_dim;
    const float *k = args->k + head * size, *v = args->v + head * size;
    int32_t *keys = args->keys + head * padded * dim / 2, *values = args->values + head * padded * dim / 2;
    float *scales = args->scales + head * (dim + 1), inverses[dim];

    vf key_absmax = splat(1e-20f);
    for (long d = 0; d < dim; d += LANES) store(scales + d, key_absmax);
    for (long j = 0; j <= last; j++)
        for (long d = 0; d < dim; d += LANES) {
            __builtin_prefetch(k + (j + 8) * stride + d), __builtin_prefetch(v + (j + 8) * stride + d);
            key_absmax = vmax(key_absmax, vabs(load_head(k + j * stride, d, size)));
            store(scales + d, vmax(load(scales + d), vabs(load_head(v + j * stride, d, size))));
        }
    for (long d = 0; d < dim; d++) scales[d] /= VALUE_MAX, inverses[d] = 1 / scales[d];
    scales[dim] = max_lanes(key_absmax) / operand_max(size);

    float inverse = 1 / scales[dim];
    for (long j = 0; j < padded; j++) { /* the padding repeats the last position, and the bias hides it */
        long at = MIN(j, last) * stride, partner = MIN(j + LANES, last) * stride;
        int32_t pairs[dim / 2], *column = keys + j / PANEL * dim / 2 * PANEL + j % PANEL;
        for (long d = 0; d < dim; d += LANES)
            store_shorts((int16_t *)pairs + d, to_int(load_head(k + at, d, size) * inverse));
        UNROLL for (long d = 0; d < dim / 2; d++) column[d * PANEL] = pairs[d];
        for (long d = 0, pair = j / (2 * LANES) * LANES + j % LANES; !(j & LANES) && d < dim; d += LANES) {
            vi low = to_int(load_head(v + at, d, size) * load(inverses + d));
            vi high = to_int(load_head(v + partner, d, size) * load(inverses + d));
            vi both = (low & 0xffff) | (high << 16);
            memcpy(values + (d / PANEL * padded / 2 + pair) * PANEL + d % PANEL, &both, sizeof both);
        }
    }
}

/* 2^x within 1e-4 of its value, which is all that a weight's bits hold. */
INLINE vf rough_exp2(vf x) {
#if LANES == 16
    x = vmax(x, splat(-100.0f));
    vf f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vf p = fmadd(fmadd(fmadd(splat(0.07706704f), f, splat(0.22764499f)), f, splat(0.69511679f)), f, splat(1));
    return _mm512_scalef_ps(p, x);
#else
    return vexp2(x);
#endif
}

/* One query's running softmax. Its sums are relative to the largest score so far. */
typedef struct {
    vf total;
    float max_score, score_scale;
    const float *bias; /* like that of `AttentionArgs` */
} Query;

/* Adds the keys [first, first + width) of one head to the `sums`, [TILE_ROWS][dim], of a tile of queries. */
INLINE void attend_chunk(const AttentionArgs *args, long head, long first, long width, const int16_t *q,
                         Query *queries, float *sums) {
    long dim = args->dim, pairs = args->head_dim / 2, padded = args->padded;
    const char *keys = (char *)args->keys + (head * padded + first) * dim * 2;
    const char *values = (char *)args->values + (head * padded * dim + first * PANEL) * 2;
    vf scores[TILE_ROWS][CHUNK / LANES], maxes[TILE_ROWS], old_factors[TILE_ROWS], new_factors[TILE_ROWS];
    vi products[TILE_ROWS * TILE_VECS], weights[TILE_ROWS][CHUNK / LANES / 2];

    UNROLL for (int r = 0; r < TILE_ROWS; r++) maxes[r] = splat(-1e30f);
    for (long j = 0; j < width; j += PANEL) {
        matmul_tile(TILE_ROWS, 0, (char *)q, dim * 2, keys + j * dim * 2, pairs, NULL, 0, products);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECS; v++) {
            vf score = fmadd(to_float(products[r * TILE_VECS + v]), splat(queries[r].score_scale),
                             load(queries[r].bias + first + j + v * LANES));
            scores[r][j / LANES + v] = score, maxes[r] = vmax(maxes[r], score);
        }
    }
    float chunk_maxes[TILE_ROWS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) chunk_maxes[r] = max_lanes(maxes[r]);
    UNROLL for (int r = 0; r < TILE_ROWS; r++) { /* the chunk's own largest weight uses all of the bits */
        float chunk_max = chunk_maxes[r], old_max = queries[r].max_score, zero = chunk_max - WEIGHT_BITS;
        vf total = {0}, ratio = rough_exp2(splat(-fabsf(chunk_max - old_max)));
        for (long j = 0; j < width / LANES; j += 2) {
            vf low = rough_exp2(scores[r][j] - zero), high = rough_exp2(scores[r][j + 1] - zero);
            weights[r][j / 2] = to_int(low) | to_int(high) << 16, total += low + high;
        }
        vi rose = splat(chunk_max) > old_max; /* a mask, because a branch here is often mispredicted */
        old_factors[r] = vmax(ratio, (vf)((vi)splat(1) & ~rose));
        new_factors[r] = vmax(ratio, (vf)((vi)splat(1) & rose));
        queries[r].total = fmadd(total, new_factors[r], queries[r].total * old_factors[r]);
        queries[r].max_score = chunk_max > old_max ? chunk_max : old_max;
    }
    for (long d = 0; d < dim; d += PANEL) {
        matmul_tile(TILE_ROWS, 0, (char *)weights, CHUNK * 2, values + d * padded * 2, width / 2, NULL, 0,
                    products);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECS; v++) {
            float *sum = sums + r * dim + d + v * LANES;
            vf product = to_float(products[r * TILE_VECS + v]);
            store(sum, fmadd(product, new_factors[r], load(sum) * old_factors[r]));
        }
    }
}

/* Gives a tile of queries, from row `first`, their position terms as their biases. One product serves the
 * tile, since each query's terms are those of the next one, shifted by a key. scores: [TILE_ROWS][pitch]. */
static void score_positions(const AttentionArgs *args, long head, long first, const int16_t *q,
                            Query *queries, float *scores, long pitch) {
    const RelativePositions *table = args->positions;
    long dim = args->dim, last = MIN(first + TILE_ROWS, args->rows) - 1;
    long start = (table->centre - last) / PANEL * PANEL, width = table->centre - first + args->length - start;
    const char *keys = (char *)table->keys + (head * table->padded + start) * dim * 2;
    const float *bias = table->bias + head * table->padded + start;
    float to_table = table->scales[head] / args->scales[head * (dim + 1) + dim];
    float to_score = LOG2E / sqrtf(dim);
    vi products[TILE_ROWS * TILE_VECS];
    for (long j = 0; j < width; j += PANEL) {
        matmul_tile(TILE_ROWS, 0, (char *)q, dim * 2, keys + j * dim * 2, dim / 2, NULL, 0, products);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
            store(scores + r * pitch + j + v * LANES,
                  fmadd(to_float(products[r * TILE_VECS + v]), splat(queries[r].score_scale * to_table),
                        load(bias + j + v * LANES) * to_score));
    }
    for (int r = 0; r < TILE_ROWS; r++) {
        float *row = scores + r * pitch + table->centre - MIN(first + r, last) - start;
        for (long j = args->length; j < args->padded; j += LANES) store(row + j, splat(-INFINITY));
        queries[r].bias = row;
    }
}

static void attend_block(const void *context, long task) {
    const AttentionArgs *args = context;
    long head = task / args->blocks, dim = args->dim, first = task % args->blocks * BLOCK_ROWS;
    long rows = MIN(BLOCK_ROWS, args->rows - first), length = CEIL_DIV(args->length, 2 * LANES) * 2 * LANES;
    long size = args->head_dim;
    const float *scales = args->scales + head * (dim + 1);
    float sums[BLOCK_ROWS * dim] __attribute__((aligned(64)));
    int16_t quantized[BLOCK_ROWS * dim] __attribute__((aligned(64)));
    Query queries[BLOCK_ROWS];

    for (long r = 0; r < CEIL_DIV(rows, TILE_ROWS) * TILE_ROWS; r++) { /* a short tile repeats its last row */
        const float *q = args->q + (first + MIN(r, rows - 1)) * args->q_stride + head * size;
        vf absmax = splat(1e-20f);
        for (long d = 0; d < dim; d += LANES) {
            __builtin_prefetch(q + 8 * args->q_stride + d);
            absmax = vmax(absmax, vabs(load_head(q, d, size))), store(sums + r * dim + d, splat(0));
        }
        float scale = max_lanes(absmax) / operand_max(size), inverse = 1 / scale;
        for (long d = 0; d < dim; d += LANES)
            store_shorts(quantized + r * dim + d, to_int(load_head(q, d, size) * inverse));
        queries[r] = (Query){splat(0), -1e30f, scale * scales[dim] * LOG2E / sqrtf(size), args->bias};
    }
    long pitch = args->padded + 2 * PANEL + LANES;
    float *scores = args->positions ? scratch(BLOCK_ROWS * pitch * sizeof(float)) : NULL;
    for (long r = 0; scores && r < rows; r += TILE_ROWS)
        score_positions(args, head, first + r, quantized + r * dim, queries + r, scores + r * pitch, pitch);
    for (long j = 0; j < length; j += CHUNK)
        for (long r = 0; r < rows; r += TILE_ROWS)
            attend_chunk(args, head, j, MIN(CHUNK, length - j), quantized + r * dim, queries + r,
                         sums + r * dim);
    for (long r = 0; r < rows; r++) {
        float inverse = 1 / sum_lanes(queries[r].total);
        for (long d = 0; d < dim; d += LANES)
            store_head(args->out + ((first + r) * args->heads + head) * size, d, size,
                       load(sums + r * dim + d) * load(scales + d) * inverse);
    }
    free(scores);
}

static void attend(const float *q, long q_stride, long rows, const float *k, const float *v, long kv_stride,
                   long length, long heads, long head_dim, const float *key_bias,
                   const RelativePositions *positions, float *out, int threads) {
    long dim = CEIL_DIV(head_dim, PANEL) * PANEL;
    long padded = CEIL_DIV(length, PANEL) * PANEL, packed = heads * padded * dim / 2;
    int32_t *keys = scratch((2 * packed + padded + heads * (dim + 1)) * 4);
    float *bias = (float *)(keys + 2 * packed);
    for (long j = 0; j < padded; j++) bias[j] = j >= length ? -INFINITY : key_bias ? key_bias[j] * LOG2E : 0;
    AttentionArgs args = {q, k, v, bias, q_stride, kv_stride, rows, length, padded, heads,
                          CEIL_DIV(rows, BLOCK_ROWS), head_dim, dim, keys, keys + packed, bias + padded, out,
                          positions};
    parallel_for(pack_head, &args, heads, threads);
    parallel_for(attend_block, &args, heads * args.blocks, threads);
    free(keys);
}

/* `rows` queries attend to `length` keys. key_bias: [length] or NULL. */
void dense_attention(const float *q, long q_stride, long rows, const float *k, const float *v, long kv_stride,
                     long length, long heads, long dim, const float *key_bias, float *out, int threads) {
    attend(q, q_stride, rows, k, v, kv_stride, length, heads, dim, key_bias, NULL, out, threads);
}

void relative_attention(const float *qkv, long length, long heads, long dim,
                        const RelativePositions *positions, float *out, int threads) {
    long size = heads * dim;
    attend(qkv, 3 * size, length, qkv + size, qkv + 2 * size, 3 * size, length, heads, dim, NULL, positions,
           out, threads);
}

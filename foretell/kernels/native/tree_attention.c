/* Attention of draft nodes over an fp16 cache: an unmasked prefix, then each node's ancestors.
 *
 * Sums run over keys in ascending order, and a masked key adds exactly zero. So a node's output has the same
 * bits as when its path is decoded one token at a time: drafting and batching cannot change the text. */
#include "simd.h"

typedef struct {
    const float *q, *k, *v; /* [nodes][stride], with contiguous heads; k and v are NULL for cross-attention */
    long q_stride, kv_stride;
    uint16_t *cache;        /* [2][kv_heads][capacity][dim] */
    long capacity, heads, kv_heads, dim;
    const int32_t *spans;   /* [requests][4]: first node, nodes, first cache row, prefix length */
    const int32_t *parents; /* [nodes], within the request; -1 at the root */
    const float *key_bias;  /* [capacity] or NULL */
    float *out;             /* [nodes][heads * dim] */
} AttentionArgs;

/* Reduces `count` vectors by adding neighbouring lanes, so that each one's sum ends in the result. */
INLINE vf reduce_pairs(vf *sums, int count) {
    UNROLL for (int width = count / 2; width; width /= 2)
        UNROLL for (int j = 0; j < width; j++) sums[j] = pair_sums(sums[2 * j], sums[2 * j + 1]);
    return sums[0];
}

/* The dot products of each query with LANES keys, of which only the first `valid` are read. */
INLINE void score_block(int rows, const float **q, const uint16_t *keys, long dim, long valid, vf *dots) {
    vf parts[TILE_ROWS][LANES / TILE_VECS];
    for (int part = 0; part < LANES / TILE_VECS; part++) {
        vf sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = splat(0);
        for (long d = 0; d < dim; d += LANES) {
            vf key[TILE_VECS];
            UNROLL for (int j = 0; j < TILE_VECS; j++)
                key[j] = load_half(keys + MIN(part * TILE_VECS + j, valid - 1) * dim + d);
            UNROLL for (int r = 0; r < rows; r++) {
                vf query = load(q[r] + d);
                UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = fmadd(query, key[j], sums[r][j]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) parts[r][part] = reduce_pairs(sums[r], TILE_VECS);
    }
    UNROLL for (int r = 0; r < rows; r++) dots[r] = reduce_pairs(parts[r], LANES / TILE_VECS);
}

/* out[r] = the mean of the values under weights[r], which need not sum to 1. */
INLINE void weighted_mean(int rows, const float *weights, long pitch, const uint16_t *values, long length,
                          long dim, float **out) {
    for (long d = 0; d < dim; d += PANEL) {
        vf sums[TILE_ROWS][TILE_VECS];
        float totals[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            totals[r] = 0;
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = splat(0);
        }
        for (long j = 0; j < length; j++) {
            vf value[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++) value[v] = load_half(values + j * dim + d + v * LANES);
            UNROLL for (int r = 0; r < rows; r++) {
                totals[r] += weights[r * pitch + j];
                UNROLL for (int v = 0; v < TILE_VECS; v++)
                    sums[r][v] = fmadd(splat(weights[r * pitch + j]), value[v], sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) store(out[r] + d + v * LANES, sums[r][v] / totals[r]);
    }
}

/* One KV head of one request. */
INLINE void attend_head(const AttentionArgs *args, long task, long dim) {
    const int32_t *span = args->spans + task / args->kv_heads * 4;
    long head = task % args->kv_heads, group = args->heads / args->kv_heads;
    long node_start = span[0], nodes = span[1], kv_start = span[2], prefix_len = span[3];
    uint16_t *keys = args->cache + (head * args->capacity + kv_start) * dim;
    uint16_t *values = keys + args->kv_heads * args->capacity * dim;
    for (long node = 0; args->k && node < nodes; node++)
        for (long d = 0; d < dim; d += LANES) {
            long from = (node_start + node) * args->kv_stride + head * dim + d;
            long to = (prefix_len + node) * dim + d;
            store_half(keys + to, load(args->k + from));
            store_half(values + to, load(args->v + from));
        }

    long pitch = CEIL_DIV(prefix_len + nodes, LANES) * LANES, queries = nodes * group;
    float *scores = scratch((TILE_ROWS + 1) * pitch * sizeof(float)), *bias = scores + TILE_ROWS * pitch;
    memset(bias, 0, pitch * sizeof(float));
    if (args->key_bias) memcpy(bias, args->key_bias + kv_start, prefix_len * sizeof(float));

    for (long tiles = CEIL_DIV(queries, TILE_ROWS), query = 0; tiles; tiles--) {
        int rows = (queries - query) / tiles;
        long length = prefix_len + (args->k ? (query + rows - 1) / group + 1 : 0); /* parents come first */
        const float *q[TILE_ROWS];
        float *out[TILE_ROWS];
        for (int r = 0; r < rows; r++) {
            long node = node_start + (query + r) / group, column = (head * group + (query + r) % group) * dim;
            q[r] = args->q + node * args->q_stride + column;
            out[r] = args->out + node * args->heads * dim + column;
        }
        for (long j = 0; j < length; j += LANES) {
            for (long line = 0; line < LANES * dim; line += 32) {
                __builtin_prefetch(keys + (j + 2 * LANES) * dim + line);
                __builtin_prefetch(values + j * dim + line, 0, 2);
            }
            vf dots[TILE_ROWS];
            WITH_CONSTANT(ROWS, rows, TILE_ROWS, score_block(ROWS, q, keys + j * dim, dim, length - j, dots));
            for (int r = 0; r < rows; r++)
                store(scores + r * pitch + j, fmadd(dots[r], splat(1 / sqrtf(dim)), load(bias + j)));
        }
        for (int r = 0; r < rows; r++, query++) {
            float *row = scores + r * pitch;
            for (long j = pitch - 1, ancestor = args->k ? query / group : -1; j >= prefix_len; j--) {
                if (j - prefix_len == ancestor) ancestor = args->parents[node_start + ancestor];
                else row[j] = -INFINITY;
            }
            vf maxes = splat(-INFINITY);
            for (long j = 0; j < length; j += LANES) maxes = vmax(maxes, load(row + j));
            float max_score = max_lanes(maxes);
            for (long j = 0; j < length; j += LANES)
                store(row + j, vexp2((load(row + j) - max_score) * LOG2E));
        }
        WITH_CONSTANT(ROWS, rows, TILE_ROWS, weighted_mean(ROWS, scores, pitch, values, length, dim, out));
    }
    free(scores);
}

static void attention_task(const void *context, long task) {
    const AttentionArgs *args = context;
    if (args->dim == 64) attend_head(args, task, 64); /* the common size, with its loops unrolled */
    else attend_head(args, task, args->dim);
}

void tree_attention(const float *q, long q_stride, const float *k, const float *v, long kv_stride,
                    uint16_t *cache, long capacity, long heads, long kv_heads, long dim, const int32_t *spans,
                    long requests, const int32_t *parents, const float *key_bias, float *out, int threads) {
    AttentionArgs args = {q, k, v, q_stride, kv_stride, cache, capacity, heads, kv_heads, dim, spans, parents,
                          key_bias, out};
    parallel_for(attention_task, &args, requests * kv_heads, threads);
}

/* Attention of draft nodes over an fp16 cache: an unmasked prefix, then each node's ancestors.
 *
 * Sums run over keys in ascending order, and a masked key adds exactly zero. So a node's output has the same
 * bits as when its path is decoded one token at a time: drafting and batching cannot change the text. */
#include "simd.h"

typedef struct {
    const float *q, *k, *v; /* [nodes][stride], heads side by side; k and v are NULL when there is no tree */
    long q_stride, kv_stride;
    uint16_t *cache;        /* [2][kv_heads][capacity][size] */
    long capacity, heads, kv_heads, size;
    const int32_t *spans;   /* [requests][4]: first node, nodes, first cache row, prefix length */
    const int32_t *parents; /* [nodes], within the request; -1 at the root */
    const float *key_bias;  /* [capacity] or NULL */
    float *out;             /* [nodes][heads * size] */
} Call;

INLINE vf fold(vf *sums, int count) {
    UNROLL for (int width = count / 2; width; width /= 2)
        UNROLL for (int j = 0; j < width; j++) sums[j] = pair_sums(sums[2 * j], sums[2 * j + 1]);
    return sums[0];
}

/* The dot products of each query with LANES keys, of which only the first `valid` are read. */
INLINE void score_block(int rows, const float **q, const uint16_t *keys, long size, long valid, vf *dots) {
    vf parts[TILE_ROWS][LANES / TILE_VECS];
    for (int part = 0; part < LANES / TILE_VECS; part++) {
        vf sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = splat(0);
        for (long d = 0; d < size; d += LANES) {
            vf key[TILE_VECS];
            UNROLL for (int j = 0; j < TILE_VECS; j++)
                key[j] = load_half(keys + MIN(part * TILE_VECS + j, valid - 1) * size + d);
            UNROLL for (int r = 0; r < rows; r++) {
                vf query = load(q[r] + d);
                UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = fmadd(query, key[j], sums[r][j]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) parts[r][part] = fold(sums[r], TILE_VECS);
    }
    UNROLL for (int r = 0; r < rows; r++) dots[r] = fold(parts[r], LANES / TILE_VECS);
}

INLINE void weigh_values(int rows, const float *weights, long pitch, const uint16_t *values, long length, long size,
                         float **out) {
    for (long d = 0; d < size; d += PANEL) {
        vf sums[TILE_ROWS][TILE_VECS];
        float totals[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            totals[r] = 0;
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = splat(0);
        }
        for (long j = 0; j < length; j++) {
            vf value[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++) value[v] = load_half(values + j * size + d + v * LANES);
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

INLINE void attend_with_size(const Call *call, long task, long size) {
    const int32_t *span = call->spans + task / call->kv_heads * 4;
    long head = task % call->kv_heads, first = span[0], nodes = span[1], start = span[2], prefix = span[3];
    long group = call->heads / call->kv_heads;
    uint16_t *keys = call->cache + (head * call->capacity + start) * size;
    uint16_t *values = keys + call->kv_heads * call->capacity * size;
    for (long node = 0; call->k && node < nodes; node++)
        for (long d = 0; d < size; d += LANES) {
            long from = (first + node) * call->kv_stride + head * size + d, to = (prefix + node) * size + d;
            store_half(keys + to, load(call->k + from));
            store_half(values + to, load(call->v + from));
        }

    long pitch = CEIL_DIV(prefix + nodes, LANES) * LANES, queries = nodes * group;
    float *scores = scratch((TILE_ROWS + 1) * pitch * sizeof(float)), *bias = scores + TILE_ROWS * pitch;
    memset(bias, 0, pitch * sizeof(float));
    if (call->key_bias) memcpy(bias, call->key_bias + start, prefix * sizeof(float));

    for (long tiles = CEIL_DIV(queries, TILE_ROWS), query = 0; tiles; tiles--) {
        int rows = (queries - query) / tiles;
        long length = prefix + (call->k ? (query + rows - 1) / group + 1 : 0); /* parents come first */
        const float *q[TILE_ROWS];
        float *out[TILE_ROWS];
        for (int r = 0; r < rows; r++) {
            long node = first + (query + r) / group, column = (head * group + (query + r) % group) * size;
            q[r] = call->q + node * call->q_stride + column;
            out[r] = call->out + node * call->heads * size + column;
        }
        for (long j = 0; j < length; j += LANES) {
            for (long line = 0; line < LANES * size; line += 32) {
                __builtin_prefetch(keys + (j + 2 * LANES) * size + line);
                __builtin_prefetch(values + j * size + line, 0, 2);
            }
            vf dots[TILE_ROWS];
            WITH_CONSTANT(ROWS, rows, TILE_ROWS, score_block(ROWS, q, keys + j * size, size, length - j, dots));
            for (int r = 0; r < rows; r++)
                store(scores + r * pitch + j, fmadd(dots[r], splat(1 / sqrtf(size)), load(bias + j)));
        }
        for (int r = 0; r < rows; r++, query++) {
            float *row = scores + r * pitch;
            for (long j = pitch - 1, ancestor = call->k ? query / group : -1; j >= prefix; j--) {
                if (j - prefix == ancestor) ancestor = call->parents[first + ancestor];
                else row[j] = -INFINITY;
            }
            vf peak = splat(-INFINITY);
            for (long j = 0; j < length; j += LANES) peak = vmax(peak, load(row + j));
            float top = max_lanes(peak);
            for (long j = 0; j < length; j += LANES) store(row + j, vexp2((load(row + j) - top) * LOG2E));
        }
        WITH_CONSTANT(ROWS, rows, TILE_ROWS, weigh_values(ROWS, scores, pitch, values, length, size, out));
    }
    free(scores);
}

static void attend(const void *context, long task) {
    const Call *call = context;
    if (call->size == 64) attend_with_size(call, task, 64); /* the common size, with its loops unrolled */
    else attend_with_size(call, task, call->size);
}

void tree_attention(const float *q, long q_stride, const float *k, const float *v, long kv_stride, uint16_t *cache,
                    long capacity, long heads, long kv_heads, long size, const int32_t *spans, long requests,
                    const int32_t *parents, const float *key_bias, float *out, int threads) {
    Call call = {q, k, v, q_stride, kv_stride, cache, capacity, heads, kv_heads, size, spans, parents, key_bias, out};
    parallel(attend, &call, requests * kv_heads, threads);
}

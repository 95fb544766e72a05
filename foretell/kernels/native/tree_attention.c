/* Attention of draft nodes over an fp16 cache: an unmasked prefix, then each node's ancestors.
 *
 * Sums run over keys in ascending order, and a masked key adds exactly zero. So a node's output has the same
 * bits as when its path is decoded one token at a time: drafting and batching cannot change the text. */
#include "attention.h"

#define GROUP_TILES 3 /* are scored together, so that their arithmetic hides the wait for keys and values */
#define GROUP_ROWS (GROUP_TILES * TILE_ROWS)

/* Reduces `count` vectors by adding neighbouring lanes, so that each one's sum ends in the result. */
INLINE vf reduce_pairs(vf *sums, int count) {
    UNROLL for (int width = count / 2; width; width /= 2)
        UNROLL for (int j = 0; j < width; j++) sums[j] = pair_sums(sums[2 * j], sums[2 * j + 1]);
    return sums[0];
}

/* The dot products of each query with LANES keys, of which only the first `valid` are read.
 * Meanwhile it prefetches a block of `next_keys` and one of `values`. */
INLINE void score_block(int rows, const float **q, const uint16_t *keys, long dim, long valid,
                        const uint16_t *next_keys, const uint16_t *values, vf *dots) {
    vf parts[TILE_ROWS][LANES / TILE_VECS];
    for (int part = 0; part < LANES / TILE_VECS; part++) {
        vf sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = splat(0);
        for (long d = 0; d < dim; d += LANES) {
            for (long line = 0; line < PANEL; line += 32) {
                long at = (part * dim + d) * TILE_VECS + line;
                __builtin_prefetch(next_keys + at), __builtin_prefetch(values + at, 0, 2);
            }
            vf key[TILE_VECS];
            UNROLL for (int j = 0; j < TILE_VECS; j++)
                key[j] = load_half_head(keys + MIN(part * TILE_VECS + j, valid - 1) * dim, d, dim);
            UNROLL for (int r = 0; r < rows; r++) {
                vf query = load_head(q[r], d, dim);
                UNROLL for (int j = 0; j < TILE_VECS; j++) sums[r][j] = fmadd(query, key[j], sums[r][j]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) parts[r][part] = reduce_pairs(sums[r], TILE_VECS);
    }
    UNROLL for (int r = 0; r < rows; r++) dots[r] = reduce_pairs(parts[r], LANES / TILE_VECS);
}

/* Turns one node's scores into weights, of which only its path's are not zero, and returns their sum.
 * `node` is -1 in cross-attention. Each weight is added in the lane of its position, not of its cache row. */
INLINE float softmax_path(float *row, long length, long prefix_len, const int32_t *parents, long node) {
    long path[node + 2], depth = 0, whole = prefix_len / LANES * LANES;
    for (long j = CEIL_DIV(length, LANES) * LANES - 1; j >= prefix_len; j--) {
        if (j - prefix_len == node) path[depth++] = j, node = parents[node];
        else row[j] = -INFINITY;
    }
    float max_score = max_row(row, CEIL_DIV(length, LANES) * LANES);
    vf sum = {0};
    for (long j = 0; j < length; j += LANES) {
        vf weights = vexp2((load(row + j) - max_score) * LOG2E);
        store(row + j, weights);
        if (j < whole) sum += weights;
    }
    float lanes[LANES];
    store(lanes, sum);
    for (long j = whole; j < prefix_len + depth; j++)
        lanes[j % LANES] += row[j < prefix_len ? j : path[prefix_len + depth - 1 - j]];
    return sum_lanes(load(lanes));
}

/* out[r] = the mean of the values under weights[r], whose sum is totals[r]. */
INLINE void weighted_mean(int rows, const float *weights, const float *totals, long pitch,
                          const uint16_t *values, long length, long dim, float **out) {
    for (long d = 0; d < dim; d += PANEL) {
        vf sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = splat(0);
        for (long j = 0; j < length; j++) {
            vf value[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                value[v] = load_half_head(values + j * dim, d + v * LANES, dim);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
                sums[r][v] = fmadd(splat(weights[r * pitch + j]), value[v], sums[r][v]);
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
            store_head(out[r], d + v * LANES, dim, sums[r][v] / totals[r]);
    }
}

static void store_kv(const TreeAttention *args, const int32_t *span) {
    long dim = args->dim, first_row = span[2] + span[3] + args->skipped;
    for (long head = 0; head < args->kv_heads; head++) {
        uint16_t *keys = args->cache + (head * args->capacity + first_row) * dim;
        uint16_t *values = keys + args->kv_heads * args->capacity * dim;
        for (long node = 0; node < span[1] - args->skipped; node++)
            for (long d = 0; d < dim; d += LANES) {
                long from = (span[0] + node) * args->kv_stride + head * dim;
                store_half_head(keys + node * dim, d, dim, load_head(args->k + from, d, dim));
                store_half_head(values + node * dim, d, dim, load_head(args->v + from, d, dim));
            }
    }
}

/* One of `parts` equal shares of the queries of one KV head of one request. */
INLINE void attend_head(const TreeAttention *args, long unit, long part, long parts, long dim) {
    const int32_t *span = args->spans + unit / args->kv_heads * 4;
    long head = unit % args->kv_heads, group = args->heads / args->kv_heads;
    long node_start = span[0], nodes = span[1], kv_start = span[2], prefix_len = span[3];
    const uint16_t *keys = args->cache + (head * args->capacity + kv_start) * dim;
    const uint16_t *values = keys + args->kv_heads * args->capacity * dim;
    long all = (nodes - args->skipped) * group;
    if (part >= (parts = MIN(parts, CEIL_DIV(all, TILE_ROWS)))) return;

    long query = args->skipped * group + all * part / parts;
    long queries = all * (part + 1) / parts - all * part / parts;
    long pitch = CEIL_DIV(prefix_len + nodes, LANES) * LANES, end = query + queries;
    float *bias = scratch((1 + MIN(queries, GROUP_ROWS)) * pitch * sizeof(float)), *scores = bias + pitch;
    vf scale = splat(1 / sqrtf(dim));
    memset(bias, 0, pitch * sizeof(float));
    if (args->key_bias) memcpy(bias, args->key_bias + kv_start, prefix_len * sizeof(float));

    for (long groups = CEIL_DIV(queries, GROUP_ROWS); groups; groups--) {
        int rows = (end - query) / groups, tiles = CEIL_DIV(rows, TILE_ROWS), starts[GROUP_TILES + 1];
        for (int tile = 0; tile <= tiles; tile++) starts[tile] = rows * tile / tiles;
        long length = prefix_len + (args->k ? (query + rows - 1) / group + 1 : 0); /* parents come first */
        const float *q[GROUP_ROWS];
        float *out[GROUP_ROWS], totals[GROUP_ROWS];
        for (int r = 0; r < rows; r++) {
            long node = node_start + (query + r) / group - args->skipped;
            long column = (head * group + (query + r) % group) * dim;
            q[r] = args->q + node * args->q_stride + column;
            out[r] = args->out + node * args->heads * dim + column;
        }
        for (long j = 0; j < length; j += LANES)
            for (int tile = 0; tile < tiles; tile++) { /* the first prefetches keys, and the last values */
                int first = starts[tile], count = starts[tile + 1] - first;
                const uint16_t *block = keys + j * dim, *next_keys = block + (tile ? 0 : 32 * dim);
                const uint16_t *next_values = tile == tiles - 1 ? values + j * dim : block;
                vf dots[TILE_ROWS];
                WITH_CONSTANT(ROWS, count, TILE_ROWS, score_block(ROWS, q + first, block, dim, length - j,
                                                                  next_keys, next_values, dots));
                for (int r = 0; r < count; r++)
                    store(scores + (first + r) * pitch + j, fmadd(dots[r], scale, load(bias + j)));
            }
        for (int r = 0; r < rows; r++, query++)
            totals[r] = softmax_path(scores + r * pitch, length, prefix_len, args->parents + node_start,
                                     args->k ? query / group : -1);
        for (int tile = 0, r = 0; tile < tiles; r = starts[++tile])
            WITH_CONSTANT(ROWS, starts[tile + 1] - r, TILE_ROWS,
                          weighted_mean(ROWS, scores + r * pitch, totals + r, pitch, values, length, dim,
                                        out + r));
    }
    free(bias);
}

/* The first `whole` heads are a task each. The rest, too few for all threads, are split into `parts`. */
typedef struct {
    const TreeAttention *args;
    long whole, parts;
} Tasks;

static void attention_task(const void *context, long task) {
    const Tasks *tasks = context;
    long whole = MIN(task, tasks->whole), parts = task < tasks->whole ? 1 : tasks->parts;
    long unit = whole + (task - whole) / parts, part = (task - whole) % parts;
    if (tasks->args->dim == 64) attend_head(tasks->args, unit, part, parts, 64); /* with its loops unrolled */
    else attend_head(tasks->args, unit, part, parts, tasks->args->dim);
}

void attend_trees(const TreeAttention *args, int threads) {
    for (long i = 0; args->k && i < args->requests; i++) store_kv(args, args->spans + 4 * i);
    long units = args->requests * args->kv_heads, rest = units % threads;
    Tasks tasks = {args, units - rest, rest ? threads / rest : 1};
    parallel_for(attention_task, &tasks, tasks.whole + rest * tasks.parts, threads);
}

void tree_attention(const float *q, long q_stride, const float *k, const float *v, long kv_stride,
                    uint16_t *cache, long capacity, long heads, long kv_heads, long dim, const int32_t *spans,
                    long requests, const int32_t *parents, const float *key_bias, float *out, int threads) {
    TreeAttention args = {q, k, v, q_stride, kv_stride, cache, capacity, heads, kv_heads, dim, spans,
                          requests, parents, key_bias, out};
    attend_trees(&args, threads);
}

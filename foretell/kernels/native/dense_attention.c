/* Unmasked self-attention for encoders. Both products run on 16-bit integers, at twice the rate of fp32
 * and with errors far below those of the int8 layers around them. */
#include "simd.h"

#define BLOCK_ROWS (8 * TILE_ROWS)
#define VALUE_MAX 2000.0f
#define WEIGHT_TOTAL 1048576.0f /* times VALUE_MAX, just inside an int32 */

typedef struct {
    const float *q, *k, *v; /* [length][stride], with contiguous heads */
    const float *bias;      /* [padded], in base 2; minus infinity past `length` */
    long stride, length, padded, heads, dim, blocks;
    int32_t *keys;   /* [heads][padded / PANEL][dim / 2][PANEL] pairs of neighbouring dimensions */
    int32_t *values; /* [heads][dim / PANEL][padded / 2][PANEL] pairs of neighbouring positions */
    float *scales;   /* [heads][dim + 1]: one for each dimension of the values, then one for the keys */
    float *out;      /* [length][heads * dim] */
} AttentionArgs;

/* The largest magnitude at which `dim` products still fit an int32. */
INLINE float operand_max(long dim) { return floorf(sqrtf(2.1e9f / dim)); }

/* Quantises one head's keys and values to 16 bits, in the layout that `matmul_tile` reads. */
static void pack_head(const void *context, long head) {
    const AttentionArgs *args = context;
    long dim = args->dim, padded = args->padded, stride = args->stride;
    const float *k = args->k + head * dim, *v = args->v + head * dim;
    int32_t *keys = args->keys + head * padded * dim / 2, *values = args->values + head * padded * dim / 2;
    float *scales = args->scales + head * (dim + 1), inverses[dim];

    vf key_absmax = splat(1e-20f);
    for (long d = 0; d < dim; d += LANES) store(scales + d, key_absmax);
    for (long j = 0; j < args->length; j++)
        for (long d = 0; d < dim; d += LANES) {
            key_absmax = vmax(key_absmax, vabs(load(k + j * stride + d)));
            store(scales + d, vmax(load(scales + d), vabs(load(v + j * stride + d))));
        }
    for (long d = 0; d < dim; d++) scales[d] /= VALUE_MAX, inverses[d] = 1 / scales[d];
    scales[dim] = max_lanes(key_absmax) / operand_max(dim);

    float inverse = 1 / scales[dim];
    for (long j = 0; j < padded; j++) { /* the padding repeats the last position, and the bias hides it */
        long at = MIN(j, args->length - 1) * stride, next = MIN(j + 1, args->length - 1) * stride;
        int32_t pairs[dim / 2];
        for (long d = 0; d < dim; d += LANES)
            store_shorts((int16_t *)pairs + d, to_int(load(k + at + d) * inverse));
        for (long d = 0; d < dim / 2; d++) keys[(j / PANEL * dim / 2 + d) * PANEL + j % PANEL] = pairs[d];
        for (long d = 0; j % 2 == 0 && d < dim; d += LANES) {
            vi low = to_int(load(v + at + d) * load(inverses + d));
            vi high = to_int(load(v + next + d) * load(inverses + d));
            vi both = (low & 0xffff) | (high << 16);
            memcpy(values + (d / PANEL * padded / 2 + j / 2) * PANEL + d % PANEL, &both, sizeof both);
        }
    }
}

/* The softmax of a row of base-2 scores, as 16-bit weights. Returns the sum to divide them by. */
INLINE float softmax_int16(float *scores, long padded, float max_score, int16_t *weights) {
    vf sum = {0};
    for (long j = 0; j < padded; j += LANES) {
        vf weight = vexp2(load(scores + j) - max_score);
        store(scores + j, weight), sum += weight;
    }
    float total = sum_lanes(sum), scale = fminf(32767, WEIGHT_TOTAL / total);
    for (long j = 0; j < padded; j += LANES) store_shorts(weights + j, to_int(load(scores + j) * scale));
    return total * scale;
}

static void attend_block(const void *context, long task) {
    const AttentionArgs *args = context;
    long head = task / args->blocks, dim = args->dim, padded = args->padded, pitch = padded + 32;
    long first = task % args->blocks * BLOCK_ROWS, end = MIN(first + BLOCK_ROWS, args->length);
    const char *keys = (char *)args->keys + head * padded * dim * 2;
    const char *values = (char *)args->values + head * padded * dim * 2;
    const float *scales = args->scales + head * (dim + 1);
    float *scores = scratch(TILE_ROWS * pitch * (sizeof(float) + sizeof(int16_t)));
    int16_t *weights = (int16_t *)(scores + TILE_ROWS * pitch), queries[TILE_ROWS * dim];
    vi sums[TILE_ROWS * TILE_VECS];

    for (long row = first; row < end; row += TILE_ROWS) { /* a short last tile repeats its last row */
        float score_scales[TILE_ROWS], totals[TILE_ROWS];
        vf maxes[TILE_ROWS];
        for (int r = 0; r < TILE_ROWS; r++) {
            const float *q = args->q + MIN(row + r, end - 1) * args->stride + head * dim;
            vf absmax = splat(1e-20f);
            for (long d = 0; d < dim; d += LANES) absmax = vmax(absmax, vabs(load(q + d)));
            float scale = max_lanes(absmax) / operand_max(dim), inverse = 1 / scale;
            for (long d = 0; d < dim; d += LANES)
                store_shorts(queries + r * dim + d, to_int(load(q + d) * inverse));
            score_scales[r] = scale * scales[dim] * LOG2E / sqrtf(dim), maxes[r] = splat(-INFINITY);
        }
        for (long j = 0; j < padded; j += PANEL) {
            matmul_tile(TILE_ROWS, 0, (char *)queries, dim * 2, keys + j * dim * 2, dim / 2, NULL, 0, sums);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECS; v++) {
                vf score = fmadd(to_float(sums[r * TILE_VECS + v]), splat(score_scales[r]),
                                 load(args->bias + j + v * LANES));
                store(scores + r * pitch + j + v * LANES, score), maxes[r] = vmax(maxes[r], score);
            }
        }
        for (int r = 0; r < TILE_ROWS; r++)
            totals[r] = softmax_int16(scores + r * pitch, padded, max_lanes(maxes[r]), weights + r * pitch);
        for (long d = 0; d < dim; d += PANEL) {
            matmul_tile(TILE_ROWS, 0, (char *)weights, pitch * 2, values + d * padded * 2,
                        CEIL_DIV(args->length, 2), NULL, 0, sums);
            for (int r = 0; r < MIN(TILE_ROWS, end - row); r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
                store(args->out + ((row + r) * args->heads + head) * dim + d + v * LANES,
                      to_float(sums[r * TILE_VECS + v]) * load(scales + d + v * LANES) / totals[r]);
        }
    }
    free(scores);
}

/* key_bias: [length] or NULL. */
void dense_attention(const float *q, const float *k, const float *v, long stride, long length, long heads,
                     long dim, const float *key_bias, float *out, int threads) {
    long padded = CEIL_DIV(length, PANEL) * PANEL, packed = heads * padded * dim / 2;
    int32_t *keys = scratch((2 * packed + padded + heads * (dim + 1)) * 4);
    float *bias = (float *)(keys + 2 * packed);
    for (long j = 0; j < padded; j++) bias[j] = j >= length ? -INFINITY : key_bias ? key_bias[j] * LOG2E : 0;
    AttentionArgs args = {q, k, v, bias, stride, length, padded, heads, dim, CEIL_DIV(length, BLOCK_ROWS),
                          keys, keys + packed, bias + padded, out};
    parallel_for(pack_head, &args, heads, threads);
    parallel_for(attend_block, &args, heads * args.blocks, threads);
    free(keys);
}

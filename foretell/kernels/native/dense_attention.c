/* Unmasked self-attention for encoders. Both products run on 16-bit integers, at twice the rate of fp32
 * and with errors far below those of the int8 layers around them. */
#include "simd.h"

#define BLOCK_ROWS (8 * TILE_ROWS)
#define VALUE_MAX 2000.0f
#define WEIGHT_TOTAL 1048576.0f /* times VALUE_MAX, just inside an int32 */

typedef struct {
    const float *q, *k, *v; /* [length][stride], heads side by side */
    const float *bias;      /* [padded], in base 2; minus infinity past `length` */
    long stride, length, padded, heads, size, blocks;
    int32_t *keys;   /* [heads][padded / PANEL][size / 2][PANEL] pairs of neighbouring dimensions */
    int32_t *values; /* [heads][size / PANEL][padded / 2][PANEL] pairs of neighbouring positions */
    float *scales;   /* [heads][size + 1]: one for each dimension of the values, then one for the keys */
    float *out;      /* [length][heads * size] */
} Call;

/* The largest magnitude at which `size` products still fit an int32. */
INLINE float operand_max(long size) { return floorf(sqrtf(2.1e9f / size)); }

static void pack_head(const void *context, long head) {
    const Call *call = context;
    long size = call->size, padded = call->padded, stride = call->stride;
    const float *k = call->k + head * size, *v = call->v + head * size;
    int32_t *keys = call->keys + head * padded * size / 2, *values = call->values + head * padded * size / 2;
    float *scales = call->scales + head * (size + 1), inverses[size];

    vf key_peak = splat(1e-20f);
    for (long d = 0; d < size; d += LANES) store(scales + d, key_peak);
    for (long j = 0; j < call->length; j++)
        for (long d = 0; d < size; d += LANES) {
            key_peak = vmax(key_peak, vabs(load(k + j * stride + d)));
            store(scales + d, vmax(load(scales + d), vabs(load(v + j * stride + d))));
        }
    for (long d = 0; d < size; d++) scales[d] /= VALUE_MAX, inverses[d] = 1 / scales[d];
    scales[size] = max_lanes(key_peak) / operand_max(size);

    float inverse = 1 / scales[size];
    for (long j = 0; j < padded; j++) { /* the padding repeats the last position, and the bias hides it */
        long at = MIN(j, call->length - 1) * stride, next = MIN(j + 1, call->length - 1) * stride;
        int32_t pairs[size / 2];
        for (long d = 0; d < size; d += LANES) store_shorts((int16_t *)pairs + d, to_int(load(k + at + d) * inverse));
        for (long d = 0; d < size / 2; d++) keys[(j / PANEL * size / 2 + d) * PANEL + j % PANEL] = pairs[d];
        for (long d = 0; j % 2 == 0 && d < size; d += LANES) {
            vi low = to_int(load(v + at + d) * load(inverses + d)), high = to_int(load(v + next + d) * load(inverses + d));
            vi both = (low & 0xffff) | (high << 16);
            memcpy(values + (d / PANEL * padded / 2 + j / 2) * PANEL + d % PANEL, &both, sizeof both);
        }
    }
}

/* Turns a row of base-2 scores into integer weights, and returns what they stand for in total. */
INLINE float soften(float *scores, long padded, float top, int16_t *weights) {
    vf sum = {0};
    for (long j = 0; j < padded; j += LANES) {
        vf weight = vexp2(load(scores + j) - top);
        store(scores + j, weight), sum += weight;
    }
    float total = sum_lanes(sum), gain = fminf(32767, WEIGHT_TOTAL / total);
    for (long j = 0; j < padded; j += LANES) store_shorts(weights + j, to_int(load(scores + j) * gain));
    return total * gain;
}

static void attend_block(const void *context, long task) {
    const Call *call = context;
    long head = task / call->blocks, size = call->size, padded = call->padded, pitch = padded + 32;
    long first = task % call->blocks * BLOCK_ROWS, end = MIN(first + BLOCK_ROWS, call->length);
    const char *keys = (char *)call->keys + head * padded * size * 2;
    const char *values = (char *)call->values + head * padded * size * 2;
    const float *scales = call->scales + head * (size + 1);
    float *scores = scratch(TILE_ROWS * pitch * (sizeof(float) + sizeof(int16_t)));
    int16_t *weights = (int16_t *)(scores + TILE_ROWS * pitch), queries[TILE_ROWS * size];
    vi sums[TILE_ROWS * TILE_VECS];

    for (long row = first; row < end; row += TILE_ROWS) { /* a short last tile repeats its last row */
        float gains[TILE_ROWS], totals[TILE_ROWS];
        vf peaks[TILE_ROWS];
        for (int r = 0; r < TILE_ROWS; r++) {
            const float *q = call->q + MIN(row + r, end - 1) * call->stride + head * size;
            vf peak = splat(1e-20f);
            for (long d = 0; d < size; d += LANES) peak = vmax(peak, vabs(load(q + d)));
            float scale = max_lanes(peak) / operand_max(size), inverse = 1 / scale;
            for (long d = 0; d < size; d += LANES) store_shorts(queries + r * size + d, to_int(load(q + d) * inverse));
            gains[r] = scale * scales[size] * LOG2E / sqrtf(size), peaks[r] = splat(-INFINITY);
        }
        for (long j = 0; j < padded; j += PANEL) {
            tile_of(TILE_ROWS, 0, (char *)queries, size * 2, keys + j * size * 2, size / 2, NULL, 0, sums);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int v = 0; v < TILE_VECS; v++) {
                vf score = fmadd(to_float(sums[r * TILE_VECS + v]), splat(gains[r]), load(call->bias + j + v * LANES));
                store(scores + r * pitch + j + v * LANES, score), peaks[r] = vmax(peaks[r], score);
            }
        }
        for (int r = 0; r < TILE_ROWS; r++)
            totals[r] = soften(scores + r * pitch, padded, max_lanes(peaks[r]), weights + r * pitch);
        for (long d = 0; d < size; d += PANEL) {
            tile_of(TILE_ROWS, 0, (char *)weights, pitch * 2, values + d * padded * 2, CEIL_DIV(call->length, 2), NULL, 0, sums);
            for (int r = 0; r < MIN(TILE_ROWS, end - row); r++) UNROLL for (int v = 0; v < TILE_VECS; v++)
                store(call->out + ((row + r) * call->heads + head) * size + d + v * LANES,
                      to_float(sums[r * TILE_VECS + v]) * load(scales + d + v * LANES) / totals[r]);
        }
    }
    free(scores);
}

/* key_bias: [length] or NULL. */
void dense_attention(const float *q, const float *k, const float *v, long stride, long length, long heads, long size,
                     const float *key_bias, float *out, int threads) {
    long padded = CEIL_DIV(length, PANEL) * PANEL, packed = heads * padded * size / 2;
    int32_t *keys = scratch((2 * packed + padded + heads * (size + 1)) * 4);
    float *bias = (float *)(keys + 2 * packed);
    for (long j = 0; j < padded; j++) bias[j] = j >= length ? -INFINITY : key_bias ? key_bias[j] * LOG2E : 0;
    Call call = {q, k, v, bias, stride, length, padded, heads, size, CEIL_DIV(length, BLOCK_ROWS),
                 keys, keys + packed, bias + padded, out};
    parallel(pack_head, &call, heads, threads);
    parallel(attend_block, &call, heads * call.blocks, threads);
    free(keys);
}

/* A whole int8 layer in one call: norm, rotation, quantisation, matmul, bias, activation and residual.
 * Each output row depends on its own input row alone, bit for bit, whatever the batch or thread count. */
#include "acc16.h"
#include "block_scales.h"
#include "simd.h"

#define HADAMARD_SIGNS 0x6A09E667F3BCC908ULL /* as in torch/linear.py */
#define SLAB_ROWS 144             /* Rows are quantised and multiplied a slab at a time. */
#define SLAB_BYTES (400 << 10)    /* A slab must stay in L2 while the weights stream past it. */
#define ACC16_ROWS 19             /* With fewer, bounding the weights costs more than acc16 saves. */
#define TASK_PRODUCTS (64L << 20) /* These hide a task's start, whose weights were not prefetched. */
#define RESCORE_MARGIN 3.0f       /* A token further below the best has under 5% of its probability. */

enum { NO_NORM, LAYER_NORM, RMS_NORM };
enum { NO_ACTIVATION, GELU, SWIGLU, GELU_TANH }; /* in the order of `Activation` */

struct Layer {
    const char *weight;    /* [panels][depth / 4][PANEL][4]; under SWIGLU, gate and up vectors alternate */
    const float *scale;    /* [panels * PANEL] */
    const float *bias;     /* [panels * PANEL] */
    const int32_t *offset; /* [panels * PANEL]: what the activations' zero point adds to each sum */
    const float *gamma, *beta; /* [depth], zero past `inputs` */
    const uint8_t *block_scales; /* [panels][depth / BLOCK_SIZE][PANEL], which multiply `scale`; or NULL */
    const uint16_t *half_weight; /* [outputs][depth] in fp16 and not rotated, for rescoring; or NULL */
    long inputs, outputs, depth, panels, norm, activation; /* depth: inputs, rounded up to whole blocks */
    double eps;
};

int lanes(void) { return LANES; }
int panel_width(void) { return PANEL; }
int has_vnni(void) { return HAS_VNNI; }

/* The sum of x - mean over a row, or of its squares. Several sums run side by side, to hide their latency. */
INLINE float sum_row(const float *x, long depth, float mean, int squared) {
    vf sums[4] = {0};
    for (long i = 0; i < depth; i += 4 * LANES) UNROLL for (int v = 0; v < 4; v++) {
        vf centred = load(x + i + v * LANES) - mean;
        sums[v] = squared ? fmadd(centred, centred, sums[v]) : sums[v] + centred;
    }
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

/* Fixed sign flips, then the unscaled Walsh-Hadamard transform, of one block in place. */
INLINE void hadamard_transform(vf *v) {
    UNROLL for (int i = 0; i < BLOCK_VECS; i++) {
        vi flips = ((vi){0} + (int32_t)(HADAMARD_SIGNS >> i * LANES)) >> IOTA << 31;
        v[i] = (vf)((vi)v[i] ^ flips);
        UNROLL for (int step = 1; step < LANES; step *= 2)
            v[i] = fmadd(v[i], to_float(((IOTA & step) != 0) | 1), permute(v[i], IOTA ^ step));
    }
    UNROLL for (int step = 1; step < BLOCK_VECS; step *= 2) UNROLL for (int i = 0; i < BLOCK_VECS; i++)
        if (!(i & step)) {
            vf low = v[i], high = v[i + step];
            v[i] = low + high, v[i + step] = low - high;
        }
}

/* An input row of `depth` values, and its norm's statistics. */
typedef struct {
    const float *x, *gamma, *beta; /* gamma is NULL if the layer has no norm */
    float mean, inverse;
} Input;

/* If `x` needs padding, it is copied to `row`. */
INLINE Input read_input(const Layer *layer, const float *x, float *row) {
    long inputs = layer->inputs, depth = layer->depth, norm = layer->norm;
    float mean = 0, inverse = 1;
    if (inputs < depth) {
        x = memcpy(row, x, inputs * sizeof(float));
        memset(row + inputs, 0, (depth - inputs) * sizeof(float));
    }
    if (norm == LAYER_NORM) mean = sum_row(x, depth, 0, 0) / inputs;
    for (long i = inputs; i < depth; i++) row[i] = mean; /* so that the padding adds no variance */
    if (norm != NO_NORM) inverse = 1 / sqrtf(sum_row(x, depth, mean, 1) / inputs + (float)layer->eps);
    return (Input){x, norm == NO_NORM ? NULL : layer->gamma, layer->beta, mean, inverse};
}

INLINE vf load_normalized(Input in, long at) {
    vf x = load(in.x + at);
    return in.gamma ? fmadd((x - in.mean) * in.inverse, load(in.gamma + at), load(in.beta + at)) : x;
}

/* Normalises and rotates one row, and writes it as bytes. Prefetches `next`. It returns the scale of unsigned
 * bytes or, given `blocks`, fills those with the scales of signed ones. */
INLINE float quantize_row(const Layer *layer, const float *x, const float *next, uint8_t *out,
                          BlockScale *blocks) {
    long depth = layer->depth;
    float row[depth] __attribute__((aligned(64)));
    Input input = read_input(layer, x, row);
    vf absmax[BLOCK_VECS] = {0};
    for (long block = 0; block < depth; block += BLOCK_SIZE) {
        vf v[BLOCK_VECS];
        UNROLL for (int i = 0; i < BLOCK_VECS; i++) {
            long at = block + i * LANES;
            __builtin_prefetch(next + at);
            v[i] = load_normalized(input, at);
        }
        hadamard_transform(v);
        if (blocks) blocks[block / BLOCK_SIZE] = quantize_block(v, out + block);
        else UNROLL for (int i = 0; i < BLOCK_VECS; i++)
            store(row + block + i * LANES, v[i]), absmax[i % 4] = vmax(absmax[i % 4], vabs(v[i]));
    }
    if (blocks) return 1;
    float largest = max_lanes(vmax(vmax(absmax[0], absmax[1]), vmax(absmax[2], absmax[3])));
    float scale = fmaxf(largest, 1e-20f) / INT8_MAX, step = 1 / scale;
    for (long i = 0; i < depth; i += LANES) store_bytes(out + i, to_int(load(row + i) * step) + ZERO_POINT);
    return scale;
}

/* x * sigmoid(t), with t in base 2. */
INLINE vf mul_sigmoid(vf x, vf t) { return x / (1.0f + vexp2(vmin(-t, splat(120.0f)))); }

/* GELU, with the normal CDF as the sigmoid of an odd polynomial: within 3e-5 of the erf form. */
INLINE vf gelu(vf x) {
    vf square = vmin(x * x, splat(49.0f));
    vf slope = fmadd(splat(-7.0303358e-4f * LOG2E), square, splat(7.4011292e-2f * LOG2E));
    return mul_sigmoid(x, x * fmadd(slope, square, splat(1.5950158f * LOG2E)));
}

INLINE vf gelu_tanh(vf x) {
    return mul_sigmoid(x, x * fmadd(splat(7.1354816e-2f * LOG2E), x * x, splat(1.5957691f * LOG2E)));
}

/* Dequantises a tile, and applies the bias, activation and residual. A `whole` panel has no padding.
 * Without the rows' `scales`, the sums are the floats of `matmul_tile_blocks`. */
INLINE void epilogue(const Layer *layer, long activation, int whole, long panel, int rows, const vi *sums,
                     const float *scales, const float *residual, float *out) {
    long outputs = layer->outputs, vecs = activation == SWIGLU ? TILE_VECS / 2 : TILE_VECS;
    vi offset[TILE_VECS];
    vf scale[TILE_VECS], bias[TILE_VECS], y[TILE_VECS];
    UNROLL for (int v = 0; v < TILE_VECS; v++) {
        long col = panel * PANEL + v * LANES;
        offset[v] = load_int(layer->offset + col), scale[v] = load(layer->scale + col);
        bias[v] = load(layer->bias + col);
    }
    for (long r = 0; r < rows; r++, sums += TILE_VECS) {
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            y[v] = scales ? fmadd(to_float(sums[v] - offset[v]), scale[v] * scales[r], bias[v])
                          : fmadd((vf)sums[v], scale[v], bias[v]);
        if (activation == GELU) {
            UNROLL for (int v = 0; v < TILE_VECS; v++) y[v] = gelu(y[v]);
        } else if (activation == GELU_TANH) {
            UNROLL for (int v = 0; v < TILE_VECS; v++) y[v] = gelu_tanh(y[v]);
        } else if (activation == SWIGLU) {
            UNROLL for (int v = 0; v < TILE_VECS / 2; v++)
                y[v] = mul_sigmoid(y[2 * v], y[2 * v] * LOG2E) * y[2 * v + 1];
        }
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            long col = (panel * vecs + v) * LANES, at = r * outputs + col;
            if (v >= vecs) break;
            if (whole || col + LANES <= outputs)
                store(out + at, residual ? y[v] + load(residual + at) : y[v]);
            else for (long i = 0; i < outputs - col; i++)
                out[at + i] = y[v][i] + (residual ? residual[at + i] : 0);
        }
    }
}

/* One slab of rows, divided into even tiles: 8 rows are 4 + 4, not 6 + 2. */
typedef struct {
    const Layer *layer;
    const float *x, *residual;
    float *out;
    long stride, rows, tiles, tasks, pitch;
    uint8_t *bytes; /* [rows][pitch] */
    float *scales;  /* [rows] */
    int32_t *norms; /* [tiles][depth / CHUNK] for acc16, or NULL */
    BlockScale *blocks; /* [rows][depth / BLOCK_SIZE], or NULL */
} Slab;

static void quantize_tile(const void *context, long tile) {
    const Slab *slab = context;
    long depth = slab->layer->depth, end = slab->rows * (tile + 1) / slab->tiles;
    int32_t *norms = !HAS_VNNI && slab->norms ? slab->norms + tile * depth / CHUNK : NULL;
    if (norms) memset(norms, 0, depth / CHUNK * sizeof(int32_t));
    for (long row = slab->rows * tile / slab->tiles; row < end; row++) {
        uint8_t *bytes = slab->bytes + row * slab->pitch;
        const float *x = slab->x + row * slab->stride;
        BlockScale *blocks = slab->blocks ? slab->blocks + row * depth / BLOCK_SIZE : NULL;
        slab->scales[row] = quantize_row(slab->layer, x, x + slab->stride, bytes, blocks);
        if (norms) bound_activations(bytes, depth, norms);
    }
}

/* No hardware prefetcher follows a walk down columns. */
INLINE void prefetch_outputs(const Slab *slab, long panel, long row, int count) {
    long outputs = slab->layer->outputs, width = slab->layer->activation == SWIGLU ? PANEL / 2 : PANEL;
    for (long r = row; r < row + count; r++)
        for (long col = panel * width; col < (panel + 1) * width; col += 16) {
            __builtin_prefetch(slab->out + r * outputs + col, 0, 2);
            if (slab->residual) __builtin_prefetch(slab->residual + r * outputs + col, 0, 2);
        }
}

INLINE void store_tile(const Slab *slab, long panel, long row, int count, const vi *sums,
                       const float *scales) {
    const Layer *layer = slab->layer;
    const float *residual = slab->residual ? slab->residual + row * layer->outputs : NULL;
    float *out = slab->out + row * layer->outputs;
    if (layer->activation == NO_ACTIVATION && (panel + 1) * PANEL <= layer->outputs)
        epilogue(layer, NO_ACTIVATION, 1, panel, count, sums, scales, residual, out);
    else epilogue(layer, layer->activation, 0, panel, count, sums, scales, residual, out);
}

/* Tiles [first, last) of one panel. Together they prefetch the next panel, each its own part. */
static void multiply_panel(const Slab *slab, long panel, int first, int last) {
    const Layer *layer = slab->layer;
    long depth = layer->depth, pitch = slab->pitch;
    int rows = slab->rows, tiles = slab->tiles, step = CEIL_DIV(PANEL * 4, last - first);
    const char *weight = layer->weight + panel * PANEL * depth;
    const char *prefetch = weight + (tiles == 1 ? 4096 : PANEL * depth);
    int acc16 = !HAS_VNNI && slab->norms;
    WeightChunk chunks[acc16 ? depth / CHUNK : 1];
    if (acc16) bound_weights(weight, depth, chunks);
    for (int tile = first; tile < last; tile++, prefetch += step * (depth / 4)) {
        int row = rows * tile / tiles, count = rows * (tile + 1) / tiles - row;
        const char *x = (char *)slab->bytes + row * pitch;
        prefetch_outputs(slab, panel, row, count);
        vi sums[TILE_ROWS * TILE_VECS];
        if (acc16) {
            const int32_t *norms = slab->norms + tile * depth / CHUNK;
            for (int i = 0; i < TILE_ROWS * TILE_VECS; i++) /* which the epilogue subtracts again */
                sums[i] = load_int(layer->offset + panel * PANEL + i % TILE_VECS * LANES);
            WITH_CONSTANT(ROWS, count, TILE_ROWS, matmul_tile_acc16(ROWS, x, pitch, norms, weight, chunks,
                                                                    depth, prefetch, step, sums));
        } else {
            WITH_CONSTANT(ROWS, count, TILE_ROWS,
                          matmul_tile(ROWS, 1, x, pitch, weight, depth / 4, prefetch, step, sums));
        }
        store_tile(slab, panel, row, count, sums, slab->scales + row);
    }
}

/* The same under block scales, where the totals are in memory anyway. A few tiles, as of a draft tree, take
 * turns at a few blocks of weights. Those then reach L1 only once, and stream in as they do for one row. */
static void multiply_panel_blocks(const Slab *slab, long panel, int first, int last) {
    const Layer *layer = slab->layer;
    long depth = layer->depth, blocks = depth / BLOCK_SIZE, pitch = slab->pitch;
    int rows = slab->rows, tiles = slab->tiles, step = CEIL_DIV(PANEL * 4, last - first);
    int streams = tiles <= STREAM_TILES, together = streams ? last - first : 1;
    int across_pages = __builtin_cpu_is("intel");
    long turn = streams ? STREAM_BLOCKS : blocks;
    long ahead = streams ? STREAM_AHEAD(across_pages) : PANEL * depth;
    const char *weight = layer->weight + panel * PANEL * depth;
    for (int group = first; group < last; group += together) {
        int first_row = rows * group / tiles, all = rows * (group + together) / tiles - first_row;
        vf totals[STREAM_TILES * TILE_ROWS * TILE_VECS];
        memset(totals, 0, all * TILE_VECS * sizeof(vf));
        prefetch_outputs(slab, panel, first_row, all);
        for (long block = 0; block < blocks; block += turn)
            for (int tile = group; tile < group + together; tile++) {
                int row = rows * tile / tiles, count = rows * (tile + 1) / tiles - row;
                long length = MIN(turn, blocks - block);
                const char *b = weight + block * BLOCK_SIZE * PANEL;
                const char *prefetch = b + ahead + (tile - first) * step * length * (BLOCK_SIZE / 4);
                const char *a = (char *)slab->bytes + row * pitch + block * BLOCK_SIZE;
                const uint8_t *b_scales = layer->block_scales + (panel * blocks + block) * PANEL;
                vf *out = totals + (row - first_row) * TILE_VECS;
                WITH_CONSTANT(ROWS, count, TILE_ROWS,
                              matmul_tile_blocks(ROWS, a, pitch, slab->blocks + row * blocks + block, b,
                                                 b_scales, blocks, length, prefetch, step, across_pages, out));
            }
        store_tile(slab, panel, first_row, all, (vi *)totals, NULL);
    }
}

/* An equal share of all tiles of all panels. Threads thus split the weights, and none is read twice. */
static void multiply_share(const void *context, long task) {
    const Slab *slab = context;
    long tiles = slab->tiles, units = slab->layer->panels * tiles;
    long first = units * task / slab->tasks, last = units * (task + 1) / slab->tasks;
    void (*multiply)(const Slab *, long, int, int) = slab->blocks ? multiply_panel_blocks : multiply_panel;
    for (long panel = first / tiles; panel * tiles < last; panel++)
        multiply(slab, panel, MAX(first - panel * tiles, 0), MIN(last - panel * tiles, tiles));
}

/* Computes one row's largest outputs again, from its unrounded input and the fp16 weights. */
static void rescore_row(const void *context, long index) {
    const Slab *slab = context;
    const Layer *layer = slab->layer;
    long depth = layer->depth, outputs = layer->outputs, groups = outputs / BLOCK_SIZE;
    float row[depth] __attribute__((aligned(64))), maxes[groups + 1], *out = slab->out + index * outputs;
    Input input = read_input(layer, slab->x + index * slab->stride, row);
    for (long i = 0; i < depth; i += LANES) store(row + i, load_normalized(input, i));

    float best = -INFINITY;
    for (long i = groups * BLOCK_SIZE; i < outputs; i++) best = MAX(best, out[i]);
    maxes[groups] = best;
    for (long group = 0; group < groups; group++)
        maxes[group] = max_row(out + group * BLOCK_SIZE, BLOCK_SIZE), best = MAX(best, maxes[group]);
    for (long group = 0; group <= groups; group++) {
        if (maxes[group] < best - RESCORE_MARGIN) continue;
        for (long i = group * BLOCK_SIZE; i < MIN((group + 1) * BLOCK_SIZE, outputs); i++) {
            if (out[i] < best - RESCORE_MARGIN) continue;
            vf sum = {0};
            for (long d = 0; d < depth; d += LANES)
                sum = fmadd(load(row + d), load_half(layer->half_weight + i * depth + d), sum);
            out[i] = sum_lanes(sum) + layer->bias[i];
        }
    }
}

/* x: [rows][stride]; residual (or NULL) and out: [rows][outputs]. */
void linear(const Layer *layer, const float *x, long stride, long rows, const float *residual, float *out,
            int threads) {
    if (!rows) return;
    long depth = layer->depth, pitch = depth | 64; /* an odd number of lines, so rows share no cache set */
    long slabs = CEIL_DIV(rows, MIN(SLAB_ROWS, CEIL_DIV(SLAB_BYTES, depth))), most = CEIL_DIV(rows, slabs);
    uint8_t *bytes = scratch(most * (pitch + depth / BLOCK_SIZE * sizeof(BlockScale)));
    void *spare = bytes + most * pitch; /* for the rows' block scales, or else for acc16's norms */
    float scales[most];
    for (long i = 0; i < slabs; i++) {
        long row = rows * i / slabs, count = rows * (i + 1) / slabs - row, at = row * layer->outputs;
        long tiles = CEIL_DIV(count, TILE_ROWS), products = count * layer->panels * PANEL * depth;
        long tasks = threads > 1 ? threads * CEIL_DIV(products, threads * TASK_PRODUCTS) : 1;
        Slab slab = {layer, x + row * stride, residual ? residual + at : NULL, out + at, stride, count, tiles,
                     MIN(tasks, layer->panels * tiles), pitch, bytes, scales,
                     count < ACC16_ROWS || layer->block_scales ? NULL : spare,
                     layer->block_scales ? spare : NULL};
        parallel_for(quantize_tile, &slab, tiles, threads);
        parallel_for(multiply_share, &slab, slab.tasks, threads);
        if (layer->half_weight && !residual) parallel_for(rescore_row, &slab, count, threads);
    }
    free(bytes);
}

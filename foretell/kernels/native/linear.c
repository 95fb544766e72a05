/* A whole int8 layer in one call: norm, rotation, quantisation, matmul, bias, activation and residual.
 * Each output row depends on its own input row alone, bit for bit, whatever the batch or thread count. */
#include "simd.h"

#define HADAMARD_SIZE 64
#define HADAMARD_SIGNS 0x6A09E667F3BCC908ULL /* as in torch/linear.py */
#define ZERO_POINT 128 /* likewise */
#define BLOCK_ROWS (8 * TILE_ROWS) /* rows that one thread quantises and keeps in its cache */

enum { NO_NORM, LAYER_NORM, RMS_NORM };
enum { NO_ACTIVATION, GELU, SWIGLU, GELU_TANH }; /* in the order of `Activation` */

struct Layer {
    const char *weight;    /* [panels][depth / 4][PANEL][4]; under SWIGLU, gate and up vectors alternate */
    const float *scale;    /* [panels * PANEL] */
    const float *bias;     /* [panels * PANEL] */
    const int32_t *offset; /* [panels * PANEL]: what the activations' zero point adds to each sum */
    const float *gamma, *beta; /* [depth], zero past `inputs` */
    long inputs, outputs, depth, panels, norm, activation; /* depth: inputs, rounded up to whole blocks */
    double eps;
};

int lanes(void) { return LANES; }
int panel_width(void) { return PANEL; }
int has_vnni(void) { return HAS_VNNI; }

static void apply_norm(const Layer *layer, float *x) {
    vf sum = {0}, squares = {0};
    if (layer->norm == LAYER_NORM)
        for (long i = 0; i < layer->depth; i += LANES) sum += load(x + i);
    float mean = sum_lanes(sum) / layer->inputs;
    for (long i = 0; i < layer->depth; i += LANES) {
        vf centred = (vf)((vi)(load(x + i) - mean) & (IOTA + (int)i < (int)layer->inputs));
        squares = fmadd(centred, centred, squares);
    }
    float inverse = 1 / sqrtf(sum_lanes(squares) / layer->inputs + (float)layer->eps);
    for (long i = 0; i < layer->depth; i += LANES)
        store(x + i, fmadd((load(x + i) - mean) * inverse, load(layer->gamma + i), load(layer->beta + i)));
}

/* Fixed sign flips, then the unscaled Walsh-Hadamard transform, of each block in place.
 * Returns the largest magnitude. */
static float hadamard_transform(float *x, long depth) {
    enum { VECS = HADAMARD_SIZE / LANES };
    vf absmax = {0};
    for (; depth; x += HADAMARD_SIZE, depth -= HADAMARD_SIZE) {
        vf v[VECS];
        UNROLL for (int i = 0; i < VECS; i++) {
            vi flips = ((vi){0} + (int32_t)(HADAMARD_SIGNS >> i * LANES)) >> IOTA << 31;
            v[i] = (vf)((vi)load(x + i * LANES) ^ flips);
            UNROLL for (int step = 1; step < LANES; step *= 2)
                v[i] = fmadd(v[i], to_float(((IOTA & step) != 0) | 1), permute(v[i], IOTA ^ step));
        }
        UNROLL for (int step = 1; step < VECS; step *= 2) UNROLL for (int i = 0; i < VECS; i++)
            if (!(i & step)) {
                vf low = v[i], high = v[i + step];
                v[i] = low + high, v[i + step] = low - high;
            }
        UNROLL for (int i = 0; i < VECS; i++) store(x + i * LANES, v[i]), absmax = vmax(absmax, vabs(v[i]));
    }
    return max_lanes(absmax);
}

/* Writes one row as unsigned bytes and returns its scale. */
static float quantize_row(const Layer *layer, const float *input, uint8_t *out) {
    float x[layer->depth] __attribute__((aligned(64)));
    memcpy(x, input, layer->inputs * sizeof(float));
    memset(x + layer->inputs, 0, (layer->depth - layer->inputs) * sizeof(float));
    if (layer->norm != NO_NORM) apply_norm(layer, x);
    float scale = fmaxf(hadamard_transform(x, layer->depth), 1e-20f) / INT8_MAX, inverse = 1 / scale;
    for (long i = 0; i < layer->depth; i += LANES)
        store_bytes(out + i, to_int(load(x + i) * inverse) + ZERO_POINT);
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

/* Dequantises one row of one panel, and applies the bias, the activation and the residual. */
INLINE void epilogue(const Layer *layer, long panel, const vi *sums, float scale, const float *residual,
                     float *out) {
    vf y[TILE_VECS];
    UNROLL for (int v = 0; v < TILE_VECS; v++) {
        long col = panel * PANEL + v * LANES;
        vf sum = to_float(sums[v] - load_int(layer->offset + col));
        y[v] = fmadd(sum, load(layer->scale + col) * scale, load(layer->bias + col));
    }
    int vecs = TILE_VECS;
    if (layer->activation == GELU) {
        UNROLL for (int v = 0; v < TILE_VECS; v++) y[v] = gelu(y[v]);
    } else if (layer->activation == GELU_TANH) {
        UNROLL for (int v = 0; v < TILE_VECS; v++) y[v] = gelu_tanh(y[v]);
    } else if (layer->activation == SWIGLU) {
        vecs /= 2;
        UNROLL for (int v = 0; v < TILE_VECS / 2; v++)
            y[v] = mul_sigmoid(y[2 * v], y[2 * v] * LOG2E) * y[2 * v + 1];
    }
    UNROLL for (int v = 0; v < TILE_VECS; v++) {
        long col = (panel * vecs + v) * LANES;
        if (v >= vecs) break;
        if (col + LANES <= layer->outputs) store(out + col, residual ? y[v] + load(residual + col) : y[v]);
        else for (long i = col; i < layer->outputs; i++)
            out[i] = y[v][i - col] + (residual ? residual[i] : 0);
    }
}

/* Rows [0, rows) of the output, in the columns of panels [first, last). */
static void matmul(const Layer *layer, const float *x, long stride, long rows, long first, long last,
                   const float *residual, float *out) {
    long depth = layer->depth, pitch = depth + 64; /* not a power of two, or rows would share cache sets */
    uint8_t *bytes = scratch(rows * pitch);
    float scales[rows];
    for (long r = 0; r < rows; r++) scales[r] = quantize_row(layer, x + r * stride, bytes + r * pitch);

    int tiles = CEIL_DIV(rows, TILE_ROWS), prefetch_step = CEIL_DIV(PANEL * 4, tiles);
    for (long panel = first; panel < last; panel++) {
        const char *weight = layer->weight + panel * PANEL * depth;
        const char *prefetch = weight + (tiles == 1 ? 4096 : PANEL * depth);
        for (long tile = 0, row = 0; tile < tiles; tile++, prefetch += prefetch_step * (depth / 4)) {
            int count = (rows - row) / (tiles - tile); /* even tiles: 8 rows are 4 + 4, not 6 + 2 */
            vi sums[TILE_ROWS * TILE_VECS];
            WITH_CONSTANT(ROWS, count, TILE_ROWS,
                          matmul_tile(ROWS, 1, (char *)bytes + row * pitch, pitch, weight, depth / 4,
                                      prefetch, prefetch_step, sums));
            for (int r = 0; r < count; r++, row++)
                epilogue(layer, panel, sums + r * TILE_VECS, scales[row],
                         residual ? residual + row * layer->outputs : NULL, out + row * layer->outputs);
        }
    }
    free(bytes);
}

typedef struct {
    const Layer *layer;
    const float *x, *residual;
    float *out;
    long stride, rows, blocks, parts;
} LinearArgs;

static void matmul_task(const void *context, long task) {
    const LinearArgs *args = context;
    const Layer *layer = args->layer;
    long block = task / args->parts, part = task % args->parts;
    long row = args->rows * block / args->blocks, end = args->rows * (block + 1) / args->blocks;
    matmul(layer, args->x + row * args->stride, args->stride, end - row,
           layer->panels * part / args->parts, layer->panels * (part + 1) / args->parts,
           args->residual ? args->residual + row * layer->outputs : NULL, args->out + row * layer->outputs);
}

/* x: [rows][stride]; residual (or NULL) and out: [rows][outputs]. */
void linear(const Layer *layer, const float *x, long stride, long rows, const float *residual, float *out,
            int threads) {
    if (!rows) return;
    /* Few rows are bound by memory traffic, so threads split the weights. With many, they split the rows. */
    long blocks = CEIL_DIV(rows, BLOCK_ROWS);
    if (blocks > threads) blocks = CEIL_DIV(blocks, threads) * threads;
    long parts = blocks % threads ? CEIL_DIV(threads, blocks) : 1;
    LinearArgs args = {layer, x, residual, out, stride, rows, blocks, parts};
    parallel_for(matmul_task, &args, blocks * parts, threads);
}

/* The subsampling and the block of torch/conformer.py, built on linear.c and dense_attention.c.
 * A sequence's result is the same, bit for bit, whatever its batch or the thread count. */
#include "attention.h"

#define MAX_STAGES 4
#define FRAMES_PER_TASK 16 /* of the subsampling's output */

typedef struct {
    const float *weight, *bias; /* [taps][channels] and [channels] */
} Filter;

typedef struct {
    long num_stages, channels;
    struct {
        Filter filter;
        const Layer *pointwise; /* NULL in the first stage */
    } stages[MAX_STAGES];
} Subsampling;

typedef struct {
    const Subsampling *model;
    const float *features;
    float *out;
    long frames[MAX_STAGES + 1], widths[MAX_STAGES + 1], tasks; /* level 0 is the features */
} SubsampleArgs;

/* The last three frames of each level, which are all that the next level reads. They stay in the cache,
 * whereas the first convolution's whole output is over a hundred times the size of the features. */
typedef struct {
    const SubsampleArgs *args;
    float *frames[MAX_STAGES + 1][3], *convolved; /* each [1 + width + 1][channels], zero at the ends */
    const float *zeros;
    long computed[MAX_STAGES + 1]; /* the time of the latest frame */
} Window;

/* One frame of a 3x3 convolution of stride 2. With `shared`, all channels read one input channel. */
INLINE void convolve_frame(const Filter *filter, const float *const in[3], long width, long channels,
                           int shared, float *restrict out) {
    for (long f = 0; f < width; f++) {
        vf taps[9];
        UNROLL for (int i = 0; shared && i < 9; i++) taps[i] = splat(in[i / 3][2 * f + i % 3]);
        for (long c = 0; c < channels; c += LANES) {
            vf sum = load(filter->bias + c);
            UNROLL for (int i = 0; i < 9; i++)
                sum = fmadd(shared ? taps[i] : load(in[i / 3] + (2 * f + i % 3) * channels + c),
                            load(filter->weight + i * channels + c), sum);
            store(out + f * channels + c, shared ? vmax(sum, splat(0)) : sum);
        }
    }
}

/* A level's frame. Each level is asked for times that never go back. */
static const float *subsampled_frame(Window *window, long level, long time) {
    const SubsampleArgs *args = window->args;
    if (time < 0 || time >= args->frames[level]) return window->zeros;
    float *frame = window->frames[level][time % 3];
    if (time <= window->computed[level]) return frame;
    window->computed[level] = time;
    long width = args->widths[level], channels = args->model->channels;
    if (!level) {
        memcpy(frame + 1, args->features + time * width, width * sizeof(float));
        return frame;
    }
    const float *in[3];
    for (int i = 0; i < 3; i++) in[i] = subsampled_frame(window, level - 1, 2 * time - 1 + i);
    const Filter *filter = &args->model->stages[level - 1].filter;
    float *out = frame + channels;
    if (level == 1) {
        convolve_frame(filter, in, width, channels, 1, out);
        return frame;
    }
    convolve_frame(filter, in, width, channels, 0, window->convolved);
    linear(args->model->stages[level - 1].pointwise, window->convolved, channels, width, NULL, out, 1);
    for (long i = 0; i < width * channels; i += LANES) store(out + i, vmax(load(out + i), splat(0)));
    return frame;
}

static void subsample_task(const void *context, long task) {
    const SubsampleArgs *args = context;
    long last = args->model->num_stages, channels = args->model->channels, sizes[MAX_STAGES + 1], total = 0;
    for (long level = 0; level <= last; level++) {
        sizes[level] = CEIL_DIV((args->widths[level] + 2) * (level ? channels : 1), LANES) * LANES;
        total += (level == 1 ? 5 : 3) * sizes[level];
    }
    float *memory = memset(scratch(total * sizeof(float)), 0, total * sizeof(float)), *next = memory;
    Window window = {args, .zeros = memory, .convolved = memory + sizes[1]};
    next += 2 * sizes[1];
    for (long level = 0; level <= last; level++) {
        window.computed[level] = -1;
        for (int i = 0; i < 3; i++, next += sizes[level]) window.frames[level][i] = next;
    }
    long frames = args->frames[last], size = args->widths[last] * channels;
    for (long time = frames * task / args->tasks; time < frames * (task + 1) / args->tasks; time++) {
        const float *frame = subsampled_frame(&window, last, time);
        memcpy(args->out + time * size, frame + channels, size * sizeof(float));
    }
    free(memory);
}

/* features: [frames][mels]. Each stage halves both, rounding up. out: [frames][mels][channels] after them. */
void subsample(const Subsampling *model, const float *features, long frames, long mels, float *out,
               int threads) {
    SubsampleArgs args = {model, features, out, {frames}, {mels}};
    for (long level = 1; level <= model->num_stages; level++)
        args.frames[level] = frames = CEIL_DIV(frames, 2), args.widths[level] = mels = CEIL_DIV(mels, 2);
    args.tasks = CEIL_DIV(frames, FRAMES_PER_TASK * threads) * threads;
    parallel_for(subsample_task, &args, args.tasks, threads);
}

typedef struct {
    const Layer *up_proj1, *down_proj1, *qkv_proj, *out_proj;
    const Layer *pointwise1, *pointwise2, *up_proj2, *down_proj2;
    RelativePositions positions;
    Filter depthwise;
    const float *gamma, *beta;
    long size, mlp_size, heads, taps;
    double eps;
} ConformerBlock;

/* A step that computes each row of `out` from `in`. Threads split the rows. */
typedef struct Rows Rows;
typedef void RowStep(const Rows *rows, long row);
struct Rows {
    RowStep *step;
    const ConformerBlock *block;
    float *in, *out;
    long count, tasks;
};

static void rows_task(const void *context, long task) {
    const Rows *rows = context;
    for (long row = rows->count * task / rows->tasks; row < rows->count * (task + 1) / rows->tasks; row++)
        rows->step(rows, row);
}

static void for_rows(RowStep *step, const ConformerBlock *block, float *in, float *out, long count,
                     int threads) {
    parallel_for(rows_task, &(Rows){step, block, in, out, count, threads}, threads, threads);
}

/* x * sigmoid(t) */
INLINE vf gate(vf x, vf t) { return x / (1.0f + vexp2(vmin(t * -LOG2E, splat(120.0f)))); }

static void silu_row(const Rows *rows, long row) {
    long size = rows->block->mlp_size;
    float *x = rows->in + row * size;
    for (long i = 0; i < size; i += LANES) store(x + i, gate(load(x + i), load(x + i)));
}

/* The result replaces the first half of the row. */
static void glu_row(const Rows *rows, long row) {
    long size = rows->block->size;
    float *x = rows->in + row * 2 * size;
    for (long i = 0; i < size; i += LANES) store(x + i, gate(load(x + i), load(x + size + i)));
}

/* The depthwise convolution over one sequence's rows from `glu_row`, and SiLU. */
static void depthwise_row(const Rows *rows, long row) {
    const ConformerBlock *block = rows->block;
    long size = block->size, first = row - block->taps / 2, end = MIN(block->taps, rows->count - first);
    for (long c = 0; c < size; c += 4 * LANES) {
        vf sums[4];
        UNROLL for (int v = 0; v < 4; v++) sums[v] = load(block->depthwise.bias + c + v * LANES);
        for (long tap = first < 0 ? -first : 0; tap < end; tap++) UNROLL for (int v = 0; v < 4; v++)
            sums[v] = fmadd(load(rows->in + (first + tap) * 2 * size + c + v * LANES),
                            load(block->depthwise.weight + tap * size + c + v * LANES), sums[v]);
        UNROLL for (int v = 0; v < 4; v++)
            store(rows->out + row * size + c + v * LANES, gate(sums[v], sums[v]));
    }
}

static void norm_row(const Rows *rows, long row) {
    const ConformerBlock *block = rows->block;
    long size = block->size;
    float *x = rows->in + row * size;
    vf sum = {0}, squares = {0};
    for (long i = 0; i < size; i += LANES) sum += load(x + i);
    float mean = sum_lanes(sum) / size;
    for (long i = 0; i < size; i += LANES) squares = fmadd(load(x + i) - mean, load(x + i) - mean, squares);
    float inverse = 1 / sqrtf(sum_lanes(squares) / size + (float)block->eps);
    for (long i = 0; i < size; i += LANES)
        store(x + i, fmadd((load(x + i) - mean) * inverse, load(block->gamma + i), load(block->beta + i)));
}

/* x and out: [rows][size], where the rows are `count` sequences of these lengths. */
void conformer_block(const ConformerBlock *block, const float *x, const long *lengths, long count, float *out,
                     int threads) {
    long size = block->size, mlp_size = block->mlp_size, rows = 0;
    for (long i = 0; i < count; i++) rows += lengths[i];
    float *narrow = scratch(rows * (size + (mlp_size > 3 * size ? mlp_size : 3 * size)) * sizeof(float));
    float *wide = narrow + rows * size;

    linear(block->up_proj1, x, size, rows, NULL, wide, threads);
    for_rows(silu_row, block, wide, wide, rows, threads);
    linear(block->down_proj1, wide, mlp_size, rows, x, out, threads);

    linear(block->qkv_proj, out, size, rows, NULL, wide, threads);
    for (long i = 0, row = 0; i < count; row += lengths[i++])
        relative_attention(wide + row * 3 * size, lengths[i], block->heads, size / block->heads,
                           &block->positions, narrow + row * size, threads);
    linear(block->out_proj, narrow, size, rows, out, out, threads);

    linear(block->pointwise1, out, size, rows, NULL, wide, threads);
    for_rows(glu_row, block, wide, wide, rows, threads);
    for (long i = 0, row = 0; i < count; row += lengths[i++])
        for_rows(depthwise_row, block, wide + row * 2 * size, narrow + row * size, lengths[i], threads);
    linear(block->pointwise2, narrow, size, rows, out, out, threads);

    linear(block->up_proj2, out, size, rows, NULL, wide, threads);
    for_rows(silu_row, block, wide, wide, rows, threads);
    linear(block->down_proj2, wide, mlp_size, rows, out, out, threads);
    for_rows(norm_row, block, out, out, rows, threads);
    free(narrow);
}

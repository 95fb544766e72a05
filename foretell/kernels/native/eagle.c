/* The step of torch/eagle.py, built from the kernels of linear.c and tree_attention.c. */
#include "attention.h"

typedef struct {
    double eps;
    const Layer *feature_proj, *hidden_proj, *qkv_proj, *o_proj, *head;
    const int32_t *vocabulary;
    const float *scale, *shift; /* [taps][size] */
    const float *freqs_cis;     /* [positions][dim] */
    long taps, size, width, heads, dim, mlp_size, vocab_size, num_mlps; /* size: the target's width */
    const Layer *mlps[][2];
} Eagle;

typedef struct {
    int32_t output, token;
    float prob;
} Guess;

/* Writes the tokens whose probability reaches `floor`, up to `room` of them, and returns their number.
 * `logits` is overwritten, and has space for whole vectors. */
static long likely_tokens(const Eagle *model, float *logits, long output, float floor, Guess *out,
                          long room) {
    long length = CEIL_DIV(model->vocab_size, LANES) * LANES, count = 0;
    for (long i = model->vocab_size; i < length; i++) logits[i] = -INFINITY;
    float max_logit = max_row(logits, length);
    vf sums = {0};
    for (long i = 0; i < length; i += LANES) {
        vf weights = vexp2((load(logits + i) - max_logit) * LOG2E);
        store(logits + i, weights), sums += weights;
    }
    float sum = sum_lanes(sums), least = floor * sum;
    for (long block = 0; block < length; block += 8 * LANES) {
        long end = MIN(block + 8 * LANES, length);
        if (max_row(logits + block, end - block) < least) continue;
        for (long i = block; i < MIN(end, model->vocab_size) && count < room; i++)
            if (logits[i] >= least) out[count++] = (Guess){output, model->vocabulary[i], logits[i] / sum};
    }
    return count;
}

/* The new nodes are the last `rows` of `nodes`, and the last `outputs` of those get guesses.
 * features (or NULL): [rows][taps][size]; embeddings: [rows][size]; parents: [nodes]; positions: [rows];
 * floors: [outputs]; hidden: [nodes][width]. `count` holds the room in `guesses`, and then their number. */
void eagle_step(const Eagle *model, const float *features, const float *embeddings, long rows,
                uint16_t *cache, long capacity, long prefix_len, long nodes, const int32_t *parents,
                const int32_t *positions, const float *floors, long outputs, float *hidden, Guess *guesses,
                long *count, int threads) {
    long size = model->size, width = model->width, dim = model->dim, inner = model->heads * dim;
    long vocab_size = model->vocab_size, mlp_size = model->mlp_size, first = nodes - rows;
    long source = features ? model->taps * size : width, inputs = source + size;
    long wide_size = MAX(rows * MAX(inputs, 4 * inner), outputs * MAX(mlp_size, vocab_size) + LANES);
    float *x = scratch((rows * width + wide_size) * sizeof(float)), *wide = x + rows * width;

    for (long row = 0; row < rows; row++) {
        float *in = wide + row * inputs;
        if (features) {
            for (long at = 0; at < source; at += size)
                rms_norm(features + row * source + at, model->scale + at, size, model->eps, in + at);
            for (long i = 0; i < source; i += LANES) store(in + i, load(in + i) + load(model->shift + i));
        } else rms_norm(hidden + parents[first + row] * width, NULL, width, model->eps, in);
        rms_norm(embeddings + row * size, NULL, size, model->eps, in + source);
    }
    linear(features ? model->feature_proj : model->hidden_proj, wide, inputs, rows, NULL, x, threads);

    float *qkv = wide, *attended = wide + rows * 3 * inner, *out = hidden + (nodes - outputs) * width;
    linear(model->qkv_proj, x, width, rows, NULL, qkv, threads);
    for (long row = 0; row < rows; row++)
        for (long at = 0; at < 2 * inner; at += dim)
            apply_rope(qkv + row * 3 * inner + at, model->freqs_cis + positions[row] * dim, dim);
    int32_t span[] = {0, nodes, 0, prefix_len};
    TreeAttention args = {qkv, qkv + inner, qkv + 2 * inner, 3 * inner, 3 * inner, cache, capacity,
                          model->heads, model->heads, dim, span, 1, parents, NULL, attended, first};
    attend_trees(&args, threads);
    long unused = rows - outputs;
    linear(model->o_proj, attended + unused * inner, inner, outputs, x + unused * width, out, threads);
    for (long i = 0; i < model->num_mlps; i++) {
        linear(model->mlps[i][0], out, width, outputs, NULL, wide, threads);
        linear(model->mlps[i][1], wide, mlp_size, outputs, out, out, threads);
    }

    linear(model->head, out, width, outputs, NULL, wide, threads);
    long room = *count;
    *count = 0;
    for (long i = outputs - 1; i >= 0; i--) /* last first, since a row's padding lies in the next one */
        *count += likely_tokens(model, wide + i * vocab_size, i, floors[i], guesses + *count, room - *count);
    free(x);
}

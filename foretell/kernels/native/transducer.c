/* The step of torch/transducer.py, built on linear.c. */
#include "simd.h"

typedef struct {
    const float *embeddings; /* [vocab_size][size] */
    const Layer *projector, *head;
    long vocab_size, num_durations, size, num_layers;
    struct {
        const Layer *input_proj, *hidden_proj;
    } lstm[];
} Transducer;

INLINE vf sigmoid(vf x) { return 1.0f / (1.0f + vexp2(vmin(x * -LOG2E, splat(120.0f)))); }
INLINE vf vtanh(vf x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

/* Advances the predictors in place. x: [rows][size], their tokens' embeddings, which it overwrites. */
static void predict(const Transducer *model, float *x, float *states, long rows, int threads) {
    long size = model->size, state_size = (1 + 2 * model->num_layers) * size;
    float *gates = scratch(rows * 4 * size * sizeof(float));
    for (long layer = 0; layer < model->num_layers; layer++) {
        float *first_hidden = states + (1 + 2 * layer) * size;
        linear(model->lstm[layer].input_proj, x, size, rows, NULL, gates, threads);
        linear(model->lstm[layer].hidden_proj, first_hidden, state_size, rows, gates, gates, threads);
        for (long r = 0; r < rows; r++)
            for (long i = 0; i < size; i += LANES) {
                float *gate = gates + r * 4 * size + i, *hidden = first_hidden + r * state_size + i;
                vf kept = sigmoid(load(gate + size)) * load(hidden + size);
                vf cell = fmadd(sigmoid(load(gate)), vtanh(load(gate + 2 * size)), kept);
                vf output = sigmoid(load(gate + 3 * size)) * vtanh(cell);
                store(hidden, output), store(hidden + size, cell), store(x + r * size + i, output);
            }
    }
    linear(model->projector, x, size, rows, NULL, gates, threads);
    for (long r = 0; r < rows; r++) memcpy(states + r * state_size, gates + r * size, size * sizeof(float));
    free(gates);
}

static void log_softmax(float *x, long count) {
    long whole = count / LANES * LANES;
    vf tail = splat(-INFINITY);
    for (long i = whole; i < count; i++) tail[i - whole] = x[i];
    vf maxes = tail;
    for (long i = 0; i < whole; i += LANES) maxes = vmax(maxes, load(x + i));
    float max = max_lanes(maxes);
    vf sum = vexp2((tail - max) * LOG2E);
    for (long i = 0; i < whole; i += LANES) sum += vexp2((load(x + i) - max) * LOG2E);
    float shift = max + logf(sum_lanes(sum));
    for (long i = 0; i < whole; i += LANES) store(x + i, load(x + i) - shift);
    for (long i = whole; i < count; i++) x[i] -= shift;
}

/* tokens: [rows], negative for none; states and new_states: [rows][state_size]; frames: [rows][size];
 * logit_bias (or NULL) and logprobs: [rows][vocab_size + num_durations]. */
void transducer_step(const Transducer *model, const long *tokens, const float *states, const float *frames,
                     const float *logit_bias, long rows, float *new_states, float *logprobs, int threads) {
    long size = model->size, state_size = (1 + 2 * model->num_layers) * size, count = 0;
    float *x = scratch(rows * (size + state_size) * sizeof(float)), *advanced = x + rows * size;
    for (long r = 0; r < rows; r++)
        if (tokens[r] >= 0) {
            memcpy(x + count * size, model->embeddings + tokens[r] * size, size * sizeof(float));
            memcpy(advanced + count++ * state_size, states + r * state_size, state_size * sizeof(float));
        }
    if (count) predict(model, x, advanced, count, threads);
    for (long r = 0, n = 0; r < rows; r++) {
        const float *state = tokens[r] >= 0 ? advanced + n++ * state_size : states + r * state_size;
        memcpy(new_states + r * state_size, state, state_size * sizeof(float));
        for (long i = 0; i < size; i += LANES)
            store(x + r * size + i, vmax(load(frames + r * size + i) + load(state + i), splat(0)));
    }
    linear(model->head, x, size, rows, logit_bias, logprobs, threads);
    for (long r = 0; r < rows; r++, logprobs += model->vocab_size + model->num_durations) {
        log_softmax(logprobs, model->vocab_size);
        log_softmax(logprobs + model->vocab_size, model->num_durations);
    }
    free(x);
}

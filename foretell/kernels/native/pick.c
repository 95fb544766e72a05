/* The best token of each row of logits and its log-probability. */
#include "simd.h"

typedef struct {
    const float *logits; /* [rows][stride] */
    long stride, vocabulary;
    int32_t *tokens;
    float *logprobs;
} Call;

static void pick_row(const void *context, long row) {
    const Call *call = context;
    const float *x = call->logits + row * call->stride;
    long whole = call->vocabulary / LANES * LANES, best = 0;
    float rest[LANES];
    for (int i = 0; i < LANES; i++) rest[i] = whole + i < call->vocabulary ? x[whole + i] : -INFINITY;

    vf peak = load(rest);
    for (long i = 0; i < whole; i += LANES) peak = vmax(peak, load(x + i));
    float top = max_lanes(peak);
    vf sum = vexp2((load(rest) - top) * LOG2E);
    for (long i = 0; i < whole; i += LANES) sum += vexp2((load(x + i) - top) * LOG2E);
    while (best < whole && max_lanes(load(x + best)) != top) best += LANES;
    while (best < call->vocabulary - 1 && x[best] != top) best++;
    call->tokens[row] = best, call->logprobs[row] = -logf(sum_lanes(sum));
}

void pick_greedy(const float *logits, long stride, long rows, long vocabulary, int32_t *tokens, float *logprobs,
                 int threads) {
    parallel(pick_row, &(Call){logits, stride, vocabulary, tokens, logprobs}, rows, threads);
}

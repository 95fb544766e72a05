/* The two functions of chain.py, from the kernels of linear.c and sample.c. */
#include "simd.h"

typedef struct {
    const Layer *head;
    long first, size;
} Slot;

typedef struct {
    const Slot *slots;
    long count, vocabulary, width;
} Slots;

typedef struct {
    const Layer *state, *up, *down;
    const float *tokens; /* [vocabulary][width] */
    long inner, stop;
} Recurrence;

void slot_logits(const Slots *slots, const float *hidden, long stride, long rows, const long *which, float *logits,
                 int threads) {
    long width = slots->width, vocabulary = slots->vocabulary;
    for (long i = 0; i < rows * vocabulary; i++) logits[i] = -INFINITY;
    for (long s = 0; s < slots->count; s++) {
        const Slot *slot = slots->slots + s;
        long count = 0;
        for (long r = 0; r < rows; r++) count += which[r] == s;
        if (!count) continue;
        float *x = scratch(count * (width + slot->size) * sizeof(float)), *y = x + count * width;
        for (long r = 0, n = 0; r < rows; r++)
            if (which[r] == s) memcpy(x + n++ * width, hidden + r * stride, width * sizeof(float));
        linear(slot->head, x, width, count, NULL, y, threads);
        for (long r = 0, n = 0; r < rows; r++)
            if (which[r] == s) memcpy(logits + r * vocabulary + slot->first, y + n++ * slot->size, slot->size * sizeof(float));
        free(x);
    }
}

/* `chain` holds the keys, and gets the tokens and then -1 if it stops early. q: [length][vocabulary]. */
void draw_chain(const Recurrence *network, const Slots *slots, const float *start, long token, long s,
                const Sampling *sampling, long length, long *chain, float *q, int threads) {
    long width = slots->width, vocabulary = slots->vocabulary;
    float *hidden = scratch((2 * width + network->inner + vocabulary) * sizeof(float));
    float *x = hidden + width, *gated = x + width, *logits = gated + network->inner;
    memcpy(hidden, start, width * sizeof(float));
    memset(q, 0, length * vocabulary * sizeof(float));
    for (long n = 0; n < length; n++, s = (s + 1) % slots->count) {
        if (token == network->stop) {
            chain[n] = -1;
            continue;
        }
        const Slot *slot = slots->slots + s;
        linear(network->state, hidden, width, 1, network->tokens + token * width, x, 1);
        linear(network->up, x, width, 1, NULL, gated, threads);
        linear(network->down, gated, network->inner, 1, x, hidden, threads);
        linear(slot->head, hidden, width, 1, NULL, logits, threads);
        int32_t code;
        draw(logits, &(Sampling){sampling->temperature, sampling->top_k, slot->size}, chain[n], &code,
             q + n * vocabulary + slot->first);
        chain[n] = token = slot->first + code;
    }
    free(hidden);
}

/* The two functions of torch/recurrent_draft.py, built from the kernels of linear.c and sampling.c. */
#include "simd.h"

typedef struct {
    const Layer *layer;
    long first_token, num_tokens;
} Head;

typedef struct {
    long num_heads, vocab_size, hidden_size;
    Head heads[];
} CodebookHeads;

typedef struct {
    const Layer *state_proj, *up_proj, *down_proj;
    const float *embeddings; /* [vocab_size][hidden_size] */
    long mlp_size, stop_token;
} RecurrentDrafter;

/* hidden: [rows][stride]; slots: [rows]; logits: [rows][vocab_size]. */
void slot_logits(const CodebookHeads *codebooks, const float *hidden, long stride, long rows,
                 const long *slots, float *logits, int threads) {
    long dim = codebooks->hidden_size, vocab_size = codebooks->vocab_size;
    for (long i = 0; i < rows * vocab_size; i++) logits[i] = -INFINITY;
    for (long slot = 0; slot < codebooks->num_heads; slot++) {
        const Head *head = codebooks->heads + slot;
        long count = 0, width = head->num_tokens;
        for (long r = 0; r < rows; r++) count += slots[r] == slot;
        if (!count) continue;
        float *x = scratch(count * (dim + width) * sizeof(float)), *y = x + count * dim;
        for (long r = 0, n = 0; r < rows; r++)
            if (slots[r] == slot) memcpy(x + n++ * dim, hidden + r * stride, dim * sizeof(float));
        linear(head->layer, x, dim, count, NULL, y, threads);
        for (long r = 0, n = 0; r < rows; r++)
            if (slots[r] == slot)
                memcpy(logits + r * vocab_size + head->first_token, y + n++ * width, width * sizeof(float));
        free(x);
    }
}

/* On entry `chain` holds the random keys. On return it holds the draft tokens, and -1 after a stop token.
 * probs: [length][vocab_size]. */
void draw_chain(const RecurrentDrafter *drafter, const CodebookHeads *codebooks, const float *first_hidden,
                long token, long slot, const SamplingParams *params, long length, long *chain, float *probs,
                int threads) {
    long dim = codebooks->hidden_size, vocab_size = codebooks->vocab_size;
    float *hidden = scratch((2 * dim + drafter->mlp_size + vocab_size) * sizeof(float));
    float *x = hidden + dim, *gated = x + dim, *logits = gated + drafter->mlp_size;
    memcpy(hidden, first_hidden, dim * sizeof(float));
    memset(probs, 0, length * vocab_size * sizeof(float));
    for (long n = 0; n < length; n++, slot = (slot + 1) % codebooks->num_heads) {
        if (token == drafter->stop_token) {
            chain[n] = -1;
            continue;
        }
        const Head *head = codebooks->heads + slot;
        linear(drafter->state_proj, hidden, dim, 1, drafter->embeddings + token * dim, x, 1);
        linear(drafter->up_proj, x, dim, 1, NULL, gated, threads);
        linear(drafter->down_proj, gated, drafter->mlp_size, 1, x, hidden, threads);
        linear(head->layer, hidden, dim, 1, NULL, logits, threads);
        int32_t code;
        sample_draft(logits, &(SamplingParams){params->temperature, params->top_k, head->num_tokens},
                     chain[n], &code, probs + n * vocab_size + head->first_token);
        chain[n] = token = head->first_token + code;
    }
    free(hidden);
}

/* Greedy and top-k sampling, and rejection sampling of a chain. The random numbers are those of rng.py, and
 * the rules those of torch/rejection_sampling.py. After one scan of a row, only its top-k tokens are read. */
#include "simd.h"

#define AUX_COUNTER (1u << 30)
#define MAX_THINNING_STEPS 512 /* as in torch/rejection_sampling.py */

typedef struct {
    const float *logits; /* [rows][stride] */
    long stride, vocab_size;
    int32_t *tokens;
    float *logprobs;
} ArgmaxArgs;

/* The first best token of one row, and its log-probability. */
static void argmax_row(const void *context, long row) {
    const ArgmaxArgs *args = context;
    const float *x = args->logits + row * args->stride;
    long vector_end = args->vocab_size / LANES * LANES, best = 0;
    float tail[LANES];
    for (int i = 0; i < LANES; i++)
        tail[i] = vector_end + i < args->vocab_size ? x[vector_end + i] : -INFINITY;

    float max_logit = fmaxf(max_row(x, vector_end), max_lanes(load(tail)));
    vf sum = vexp2((load(tail) - max_logit) * LOG2E);
    for (long i = 0; i < vector_end; i += LANES) sum += vexp2((load(x + i) - max_logit) * LOG2E);
    while (best < vector_end && max_lanes(load(x + best)) != max_logit) best += LANES;
    while (best < args->vocab_size - 1 && x[best] != max_logit) best++;
    args->tokens[row] = best, args->logprobs[row] = -logf(sum_lanes(sum));
}

void argmax(const float *logits, long stride, long rows, long vocab_size, int32_t *tokens, float *logprobs,
            int threads) {
    parallel_for(argmax_row, &(ArgmaxArgs){logits, stride, vocab_size, tokens, logprobs}, rows, threads);
}

typedef struct {
    const int32_t *offsets, *members, *token_offsets, *token_groups;
    const float *weights;
} GroupTable;

typedef struct {
    const float *logits;
    float *p; /* [vocab_size] */
    int32_t *kept;
    long count;
} Row;

static uint32_t fmix32(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

static uint32_t random_bits(uint32_t key, uint32_t counter) { return fmix32(fmix32(counter) ^ key); }
static double uniform(uint32_t key, uint32_t counter) { return (random_bits(key, counter) >> 8) * 0x1p-24; }

static float gumbel(uint32_t key, uint32_t token) {
    float u = fminf(((float)(random_bits(key, token) >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
    return -logf(-log1pf(-u));
}

/* The k-th largest value, from a min-heap of the k largest so far. */
static float kth_largest(const float *x, long n, long k, float *heap) {
    for (long i = 0; i < k; i++) heap[i] = -INFINITY;
    for (long i = 0; i < n; i++) {
        while (i % LANES == 0 && i + LANES < n && !(max_lanes(load(x + i)) > heap[0])) i += LANES;
        if (!(x[i] > heap[0])) continue;
        long at = 0;
        for (long child; (child = 2 * at + 1) < k; at = child) {
            child += child + 1 < k && heap[child + 1] < heap[child];
            if (heap[child] >= x[i]) break;
            heap[at] = heap[child];
        }
        heap[at] = x[i];
    }
    return heap[0];
}

/* Fills in the row's kept tokens and their probabilities p. */
static void top_k_softmax(Row *row, const SamplingParams *params) {
    const float *x = row->logits;
    long n = params->vocab_size;
    float cutoff = fmaxf(kth_largest(x, n, MIN(params->top_k, n), row->p), -0x1.fffffep127f);
    float max_logit = -INFINITY;
    memset(row->p, 0, n * sizeof(float));
    row->count = 0;
    for (long i = 0; i < n; i++) {
        while (i % LANES == 0 && i + LANES < n && max_lanes(load(x + i)) < cutoff) i += LANES;
        if (x[i] >= cutoff) row->kept[row->count++] = i, max_logit = fmaxf(max_logit, x[i]);
    }
    float sum = 0;
    for (long i = 0; i < row->count; i++)
        sum += row->p[row->kept[i]] = expf((x[row->kept[i]] - max_logit) / (float)params->temperature);
    for (long i = 0; i < row->count; i++) row->p[row->kept[i]] /= sum;
}

/* A sample from the residual max(p - q, 0), or from p if there is no q. -1 if the residual is empty. */
static int32_t sample_residual(const Row *row, const float *q, uint32_t key) {
    int32_t best = -1;
    float best_score = -INFINITY;
    for (long i = 0; i < row->count; i++) {
        int32_t token = row->kept[i];
        float weight = row->p[token] - (q ? q[token] : 0);
        float score = weight > 0 ? logf(weight) + gumbel(key, token) : -INFINITY;
        if (score > best_score) best_score = score, best = token;
    }
    return best;
}

static int32_t sample_row(const Row *row, uint32_t key) {
    int32_t token = sample_residual(row, NULL, key);
    return token < 0 ? 0 : token; /* the logits were not finite, which the log-probability will show */
}

/* P and Q of one of the token's groups, which is chosen uniformly. */
static void group_probs(const GroupTable *groups, int32_t token, uint32_t key, const float *p, const float *q,
                        float *out) {
    int32_t first = groups->token_offsets[token], count = groups->token_offsets[token + 1] - first;
    int32_t group = groups->token_groups[first + (random_bits(key, AUX_COUNTER) >> 1) % count];
    float target = 0, draft = 0;
    for (int32_t i = groups->offsets[group]; i < groups->offsets[group + 1]; i++) {
        int32_t member = groups->members[i];
        target += p[member] * groups->weights[member], draft += q[member] * groups->weights[member];
    }
    out[0] = target, out[1] = draft;
}

/* These two return whether the draft token `child` is accepted. If it is not, they may replace `token`. */
static int verify_token(const Row *row, const float *q, int32_t child, uint32_t key, int32_t *token) {
    if (uniform(key, AUX_COUNTER + 1) * q[child] < row->p[child]) return 1;
    int32_t recovered = sample_residual(row, q, random_bits(key, AUX_COUNTER));
    if (recovered >= 0) *token = recovered;
    return 0;
}

static int verify_group(const GroupTable *groups, const Row *row, const float *q, int32_t child, uint32_t key,
                        int32_t *token) {
    float mass[2];
    group_probs(groups, child, random_bits(key, AUX_COUNTER), row->p, q, mass);
    if (uniform(random_bits(key, AUX_COUNTER), AUX_COUNTER + 1) * mass[1] < mass[0]) return 1;
    for (uint32_t step = 1; step <= MAX_THINNING_STEPS; step++) {
        uint32_t step_key = random_bits(key, AUX_COUNTER + step);
        group_probs(groups, *token = sample_row(row, step_key), step_key, row->p, q, mass);
        if (uniform(step_key, AUX_COUNTER + 1) * mass[0] < (double)mass[0] - mass[1]) break;
    }
    return 0;
}

/* Samples a draft token from one row, and writes the distribution that it came from. */
void sample_draft(const float *logits, const SamplingParams *params, long key, int32_t *token, float *p) {
    Row row = {logits, p, scratch(params->vocab_size * sizeof(int32_t))};
    top_k_softmax(&row, params);
    *token = sample_row(&row, key);
    free(row.kept);
}

/* Samples a token for every row of one request. On entry `tokens` and `logprobs` hold `argmax`'s results.
 * With `draft_probs`, the rows are a chain, whose `draft_tokens` are verified by rejection sampling, and
 * `length` gets the number of rows on the accepted path. */
void sample_top_k(const float *logits, long stride, long rows, const SamplingParams *params,
                  const uint32_t *keys, const int32_t *draft_tokens, const float *const *draft_probs,
                  const GroupTable *groups, int32_t *tokens, float *logprobs, int32_t *length) {
    long n = params->vocab_size, path_len = 1;
    Row row = {logits, scratch(n * sizeof(float)), scratch(n * sizeof(int32_t))};
    for (long r = 0; r < rows; r++, row.logits += stride) {
        top_k_softmax(&row, params);
        int32_t token = sample_row(&row, keys[r]);
        int32_t child = draft_probs && r + 1 == path_len && path_len < rows ? draft_tokens[path_len] : -1;
        if (0 <= child && child < n &&
            (groups ? verify_group(groups, &row, draft_probs[r], child, keys[r], &token)
                    : verify_token(&row, draft_probs[r], child, keys[r], &token)))
            token = child, path_len++;
        logprobs[r] += row.logits[token] - row.logits[tokens[r]];
        tokens[r] = token;
    }
    *length = path_len;
    free(row.p), free(row.kept);
}

/* Sampling under a top-k, and p/q acceptance of a chain. The random numbers are those of noise.py, and
 * the rules those of rejection.py and groups.py. Past one scan of a row, they work on its kept tokens alone. */
#include "simd.h"

#define SPARE (1u << 30)
#define MAX_THINNING 512 /* as in groups.py */

typedef struct {
    const int32_t *offsets, *members, *owner_offsets, *owners;
    const float *shares;
} Groups;

typedef struct {
    const float *logits;
    float *p; /* [vocabulary] */
    int32_t *kept;
    long count;
} Row;

static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

static uint32_t bits(uint32_t key, uint32_t counter) { return mix(mix(counter) ^ key); }
static double uniform(uint32_t key, uint32_t counter) { return (bits(key, counter) >> 8) * 0x1p-24; }

static float gumbel(uint32_t key, uint32_t token) {
    float u = fminf(((float)(bits(key, token) >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
    return -logf(-log1pf(-u));
}

/* The k-th largest value, from a heap of the largest so far whose least is on top. */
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

/* Fills in the kept tokens and p. */
static void distribute(Row *row, const Sampling *sampling) {
    const float *x = row->logits;
    long n = sampling->vocabulary;
    float least = fmaxf(kth_largest(x, n, MIN(sampling->top_k, n), row->p), -0x1.fffffep127f), top = -INFINITY;
    memset(row->p, 0, n * sizeof(float));
    row->count = 0;
    for (long i = 0; i < n; i++) {
        while (i % LANES == 0 && i + LANES < n && max_lanes(load(x + i)) < least) i += LANES;
        if (x[i] >= least) row->kept[row->count++] = i, top = fmaxf(top, x[i]);
    }
    float sum = 0;
    for (long i = 0; i < row->count; i++)
        sum += row->p[row->kept[i]] = expf((x[row->kept[i]] - top) / (float)sampling->temperature);
    for (long i = 0; i < row->count; i++) row->p[row->kept[i]] /= sum;
}

/* A draw from what is left of p without q, or from p itself if there is no q. -1 if nothing is left. */
static int32_t draw_from(const Row *row, const float *q, uint32_t key) {
    int32_t best = -1;
    float most = -INFINITY;
    for (long i = 0; i < row->count; i++) {
        int32_t token = row->kept[i];
        float weight = row->p[token] - (q ? q[token] : 0);
        float score = weight > 0 ? logf(weight) + gumbel(key, token) : -INFINITY;
        if (score > most) most = score, best = token;
    }
    return best;
}

static int32_t pick(const Row *row, uint32_t key) {
    int32_t token = draw_from(row, NULL, key);
    return token < 0 ? 0 : token; /* logits that are not finite, which the log-probability shows */
}

/* P and Q of one of the token's groups, drawn uniformly. */
static void masses(const Groups *groups, int32_t token, uint32_t key, const float *p, const float *q, float *both) {
    int32_t first = groups->owner_offsets[token], count = groups->owner_offsets[token + 1] - first;
    int32_t group = groups->owners[first + (bits(key, SPARE) >> 1) % count];
    float target = 0, draft = 0;
    for (int32_t i = groups->offsets[group]; i < groups->offsets[group + 1]; i++) {
        int32_t member = groups->members[i];
        target += p[member] * groups->shares[member], draft += q[member] * groups->shares[member];
    }
    both[0] = target, both[1] = draft;
}

/* Each returns whether the child is accepted. If it is not, `token` may be replaced. */
static int judge_token(const Row *row, const float *q, int32_t child, uint32_t key, int32_t *token) {
    if (uniform(key, SPARE + 1) * q[child] < row->p[child]) return 1;
    int32_t other = draw_from(row, q, bits(key, SPARE));
    if (other >= 0) *token = other;
    return 0;
}

static int judge_group(const Groups *groups, const Row *row, const float *q, int32_t child, uint32_t key,
                       int32_t *token) {
    float mass[2];
    masses(groups, child, bits(key, SPARE), row->p, q, mass);
    if (uniform(bits(key, SPARE), SPARE + 1) * mass[1] < mass[0]) return 1;
    for (uint32_t attempt = 1; attempt <= MAX_THINNING; attempt++) {
        uint32_t own = bits(key, SPARE + attempt);
        masses(groups, *token = pick(row, own), own, row->p, q, mass);
        if (uniform(own, SPARE + 1) * mass[0] < (double)mass[0] - mass[1]) break;
    }
    return 0;
}

/* One row's draw, and its distribution. */
void draw(const float *logits, const Sampling *sampling, long key, int32_t *token, float *p) {
    Row row = {logits, p, scratch(sampling->vocabulary * sizeof(int32_t))};
    distribute(&row, sampling);
    *token = pick(&row, key);
    free(row.kept);
}

/* A pick for every row of one request, and its log-probability in place of that of the row's best token.
 * With `proposals`, the rows are a chain, which is walked while its `drafted` tokens are accepted;
 * `length` then gets the rows on the path. */
void sample(const float *logits, long stride, long rows, const Sampling *sampling, const uint32_t *keys,
            const int32_t *drafted, const float *const *proposals, const Groups *groups, int32_t *picks,
            float *logprobs, int32_t *length) {
    long n = sampling->vocabulary, path = 1;
    Row row = {logits, scratch(n * sizeof(float)), scratch(n * sizeof(int32_t))};
    for (long r = 0; r < rows; r++, row.logits += stride) {
        distribute(&row, sampling);
        int32_t token = pick(&row, keys[r]), child = proposals && r + 1 == path && path < rows ? drafted[path] : -1;
        if (0 <= child && child < n &&
            (groups ? judge_group(groups, &row, proposals[r], child, keys[r], &token)
                    : judge_token(&row, proposals[r], child, keys[r], &token)))
            token = child, path++;
        logprobs[r] += row.logits[token] - row.logits[picks[r]];
        picks[r] = token;
    }
    *length = path;
    free(row.p), free(row.kept);
}

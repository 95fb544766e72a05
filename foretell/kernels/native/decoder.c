/* The layers of torch/decoder.py in one call. A pass streams every weight through the processor's caches, so
 * Python would run cold between the layers, and on one thread while the others wait. */
#include "attention.h"

typedef struct {
    const Layer *qkv_proj, *o_proj, *gate_up_proj, *down_proj;
    const float *qk_norm; /* [heads + kv_heads][dim] or NULL */
} DecoderLayer;

typedef struct {
    long num_layers, size, mlp_size, heads, kv_heads, dim;
    double eps;
    DecoderLayer layers[];
} Decoder;

/* x and out: [nodes][size]; freqs_cis and qkv, which is left with the last layer's: [nodes][all heads * dim];
 * caches: [layers][2][kv_heads][capacity][dim]; tapped: [nodes][num_taps][size]. */
void decoder(const Decoder *model, const float *x, long nodes, const float *freqs_cis, uint16_t *caches,
             long capacity, const int32_t *spans, long requests, const int32_t *parents, const long *taps,
             long num_taps, float *out, float *tapped, float *qkv, int threads) {
    long size = model->size, mlp_size = model->mlp_size, heads = model->heads, kv_heads = model->kv_heads;
    long dim = model->dim, stride = (heads + 2 * kv_heads) * dim;
    float *inner = scratch(nodes * MAX(mlp_size, heads * dim) * sizeof(float));
    const float *k = qkv + heads * dim, *v = k + kv_heads * dim;
    for (long index = 0; index < model->num_layers; index++, x = out) {
        const DecoderLayer *layer = model->layers + index;
        linear(layer->qkv_proj, x, size, nodes, NULL, qkv, threads);
        for (long row = 0; row < nodes * stride; row += stride) {
            for (long at = 0; layer->qk_norm && at < (heads + kv_heads) * dim; at += dim)
                rms_norm(qkv + row + at, layer->qk_norm + at, dim, model->eps, qkv + row + at);
            apply_rope(qkv + row, freqs_cis + row, (heads + kv_heads) * dim);
        }
        uint16_t *cache = caches + index * 2 * kv_heads * capacity * dim;
        tree_attention(qkv, stride, k, v, stride, cache, capacity, heads, kv_heads, dim, spans, requests,
                       parents, NULL, inner, threads);
        linear(layer->o_proj, inner, heads * dim, nodes, x, out, threads);
        linear(layer->gate_up_proj, out, size, nodes, NULL, inner, threads);
        linear(layer->down_proj, inner, mlp_size, nodes, out, out, threads);
        for (long tap = 0; tap < num_taps; tap++)
            for (long node = 0; taps[tap] == index && node < nodes; node++)
                memcpy(tapped + (node * num_taps + tap) * size, out + node * size, size * sizeof(float));
    }
    free(inner);
}

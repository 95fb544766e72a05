"""What the kernels must compute, one path at a time and in float64. It shares no code with them."""

import math

import torch


def path_to(tree, node):
    return [node] if tree[node] < 0 else [*path_to(tree, tree[node]), node]


def _attend(query, keys, values, bias=0.0):
    """One node's [heads, size] over [kv_heads, length, size]."""
    group = len(query) // len(keys)
    heads = []
    for head, vector in enumerate(query.double()):
        scores = keys[head // group].double() @ vector / math.sqrt(len(vector)) + bias
        heads.append(scores.softmax(0) @ values[head // group].double())
    return torch.cat(heads)


def tree_attention(q, k, v, cache, batch):
    """Each node as the last token of a plain sequence. Returns the output, and the cache that must result."""
    rows, written = [], cache.clone()
    for tree, (first, _, start, prefix) in zip(batch.trees, batch.spans, strict=True):
        for node in range(len(tree)):
            path = [first + above for above in path_to(tree, node)]
            new = torch.stack([k[path], v[path]]).transpose(1, 2)
            keys, values = torch.cat([cache[:, :, start : start + prefix].double(), new.double()], 2)
            rows.append(_attend(q[first + node], keys, values))
            written[:, :, start + prefix + node] = new[:, :, -1]
    return torch.stack(rows), written


def cross_attention(q, cache, batch, key_bias):
    rows = []
    for first, nodes, start, prefix in batch.spans:
        bias = 0.0 if key_bias is None else key_bias[start : start + prefix].double()
        rows += [_attend(q[first + n], *cache[:, :, start : start + prefix], bias) for n in range(nodes)]
    return torch.stack(rows)


def distribution(logits, sampling):
    """Temperature, top-k and top-p, by sorting. Ties with the last token kept are kept."""
    values = logits.double().tolist()
    ranked = sorted(values, reverse=True)
    if sampling.top_k:
        last = ranked[: sampling.top_k][-1]
        ranked = [x for x in ranked if x >= last]
    weights = [math.exp((x - ranked[0]) / sampling.temperature) for x in ranked]
    kept, mass, goal = 0, 0.0, sampling.top_p * sum(weights)
    while kept < len(ranked) and (mass < goal or sampling.top_p == 1):
        kept, mass = kept + 1, mass + weights[kept]
    scaled = [x / sampling.temperature if x >= ranked[kept - 1] else -math.inf for x in values]
    return torch.tensor(scaled, dtype=torch.float64).softmax(0)


def best_path(tree, tokens, picks, error=lambda node, token, pick: 0 if token == pick else math.inf):
    """Of all paths from the root with a finite error: the longest, then the least wrong, then the first."""
    paths = [path_to(tree, node) for node in range(len(tree))]
    errors = [sum(error(node, tokens[node], picks[tree[node]]) for node in path[1:]) for path in paths]
    return min((-len(p), e, p[-1], p) for p, e in zip(paths, errors, strict=True) if e < math.inf)[-1]


def group_masses(probs, groups):
    counts = [sum(token in group for group in groups) for token in range(len(probs))]
    return torch.stack([sum(probs[token] / counts[token] for token in group) for group in groups])


def group_emission(p, q, groups):
    """The chance that group acceptance emits each token: accepted from q, or drawn from what is left of P."""
    masses = zip(group_masses(p, groups), group_masses(q, groups), strict=True)
    by_group = [
        q * min(big_p, big_q) / max(big_q, 1e-300) + p * max(big_p - big_q, 0) / max(big_p, 1e-300)
        for big_p, big_q in masses
    ]
    members = torch.tensor([[token in group for token in range(len(p))] for group in groups])
    return (torch.stack(by_group) * members).sum(0) / members.sum(0)


def chi_square(outcomes, probs):
    """The p-value of these outcomes under these probs. Rare ones are pooled; an impossible one gives 0."""
    counts = torch.tensor(outcomes).bincount(minlength=len(probs)).double()
    expected = probs.double() * len(outcomes)
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    return float(torch.special.gammaincc(terms.new_tensor((len(terms) - 1) / 2), terms.sum() / 2))

"""Group acceptance. One program walks a request's chain, and reads only the groups that it draws."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from foretell.kernels import groups
from foretell.kernels.acceptance import Accepted, Sampling
from foretell.kernels.batch import TreeBatch
from foretell.kernels.rejection import Proposals, check_proposals
from foretell.kernels.triton.acceptance import summarize
from foretell.kernels.triton.checks import check_per_node
from foretell.kernels.triton.noise import SPARE, bits, uniform
from foretell.kernels.triton.rejection import SCAN, draw_residual, stack_proposals
from foretell.kernels.triton.summary import FIELDS, chance, emit, key_of
from foretell.kernels.triton.walk import close_path, empty_paths, node_lanes

_MEMBERS = tl.constexpr(512)


@triton.jit(do_not_specialize=["width", "max_thinning"])
def descend_groups(
    logits: tl.tensor,  # [nodes, vocabulary]
    summaries: tl.tensor,  # [nodes, FIELDS]
    qs: tl.tensor,  # [any, vocabulary]
    q_rows: tl.tensor,  # [nodes]: each node's row of `qs`, or -1
    tokens: tl.tensor,  # [nodes]
    spans: tl.tensor,  # [requests, 4]
    offsets: tl.tensor,  # this and the next four are the fields of `GroupTable`
    members: tl.tensor,
    owner_offsets: tl.tensor,
    owners: tl.tensor,
    shares: tl.tensor,
    picks: tl.tensor,  # [nodes]
    logprobs: tl.tensor,  # [nodes]
    paths: tl.tensor,  # [requests, width]
    lengths: tl.tensor,  # [requests]
    width: int,
    stride: int,
    vocabulary: int,
    max_thinning: int,
    NODES: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, NODES)
    first, nodes = tl.load(spans + 4 * request), tl.load(spans + 4 * request + 1)
    following = tl.load(tokens + first + lane + 1, lane + 1 < nodes, -1)
    leaf = tl.min(tl.where((following < 0) | (following >= vocabulary), lane, NODES), 0)

    # Attempt 0 tries the drafted token. Each later one tries a draw from p, and the first to pass ends it.
    node, attempt = 0, 0
    while node < leaf:
        at = (first + node).to(tl.int64)
        row, summary, q_row = logits + at * stride, summaries + at * FIELDS, tl.load(q_rows + at).to(tl.int64)
        key, drafted = bits(key_of(summary), attempt + SPARE), tl.load(tokens + at + 1)
        token = drafted
        if attempt > 0:
            token = draw_residual(row, summary, None, 0.0, key, vocabulary, SCAN)[0]

        owned = tl.load(owner_offsets + token)
        choice = (bits(key, SPARE) >> 1).to(tl.int32) % (tl.load(owner_offsets + token + 1) - owned)
        group = tl.load(owners + owned + choice)
        end = tl.load(offsets + group + 1)
        targets, drafts = tl.full([_MEMBERS], 0.0, tl.float32), tl.full([_MEMBERS], 0.0, tl.float32)
        for begin in range(tl.load(offsets + group), end, _MEMBERS):
            index = begin + tl.arange(0, _MEMBERS)
            member = tl.load(members + index, index < end, 0)
            share = tl.load(shares + member, index < end, 0.0)
            q = tl.load(qs + q_row * vocabulary + member, (index < end) & (q_row >= 0), 0.0)
            targets += share * chance(row, summary, member, index < end)
            drafts += share * tl.where((q_row < 0) & (member == drafted), 1.0, q)
        target, draft, u = tl.sum(targets, 0), tl.sum(drafts, 0), uniform(key, SPARE + 1)

        emit(row, summary, picks + at, logprobs + at, token)
        if (attempt == 0) & (u * draft < target):
            node += 1
            tl.store(paths + request * width + node, node)
        elif (attempt > 0) & ((u * target < target - draft) | (attempt == max_thinning)):
            leaf = node
        else:
            attempt += 1
    close_path(paths + request * width, lengths + request, node, width, NODES)


def accept_groups(
    logits: Tensor,
    tokens: Tensor,
    batch: TreeBatch,
    samplings: Sequence[Sampling],
    proposals: Proposals,
    table: groups.GroupTable,
) -> Accepted:
    groups.check_table(table, logits, batch)
    check_proposals(logits, samplings, proposals)
    check_per_node("tokens", tokens, batch)
    picks, logprobs, summaries = summarize(logits, batch, samplings)
    paths = empty_paths(batch)
    descend_groups[(len(batch.spans),)](
        *(logits, summaries, *stack_proposals(proposals, batch), tokens, batch.span_table),
        *(table.offsets, table.members, table.owner_offsets, table.owners, table.shares),
        *(picks, logprobs, *paths, paths.nodes.shape[1], logits.stride(0), logits.shape[1]),
        *(groups.MAX_THINNING, node_lanes(batch), SCAN),
        num_warps=16,
    )
    return Accepted(paths, picks, logprobs)

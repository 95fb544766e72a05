"""Which drafters an answer gets."""

from collections.abc import Sequence

from foretell.api.errors import OptionError
from foretell.api.vision import DescribeOptions
from foretell.decoding.draft import Drafter
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.drafters.merged import MergedDrafter
from foretell.decoding.drafters.recycling import RecyclingDrafter
from foretell.decoding.drafters.suffix import SuffixDrafter
from foretell.decoding.generation import Generation
from foretell.vlm.eagle.drafter import EagleDrafter, FlashDrafter
from foretell.vlm.eagle.network import Network
from foretell.vlm.model import Reading
from foretell.vlm.prompt import Prompt

_TRAINED = {"auto": EagleDrafter, "eagle": EagleDrafter, "flash": FlashDrafter}
_CREDIT = 3.0  # passes. Two early misses should not pause a drafter that is known to pay.


def check_draft(options: DescribeOptions, network: Network | None) -> None:
    if network is None and (options.draft in ("eagle", "flash") or options.draft_visual != "gate"):
        asked = f"draft {options.draft!r}" if options.draft_visual == "gate" else "draft_visual"
        raise OptionError(
            f"{asked} needs a trained drafter, and none fits this model; `foretell train eagle` makes one"
        )


def attach_drafter(
    generation: Generation,
    options: DescribeOptions,
    network: Network | None,
    prompt: Prompt,
    reading: Reading,
    earlier: Sequence[int],
) -> None:
    """`earlier` is the answer to the same question about an earlier frame, or empty."""
    members: list[Drafter] = []
    if network is not None and options.draft in _TRAINED:
        tiles = {first: len(rows) for first, rows in prompt.embeddings.items()}
        capacity, visual = generation.state.cache.capacity, options.draft_visual
        members.append(_TRAINED[options.draft](network, prompt.tokens, tiles, reading, capacity, visual))
        generation.draft_budget.balance = _CREDIT
    if options.draft in ("auto", "model-free"):
        members += [SuffixDrafter()] if members else [SuffixDrafter(), RecyclingDrafter()]
        if earlier:
            members.append(HypothesisDrafter(earlier, len(prompt.tokens)))
    if members:
        generation.drafter = members[0] if len(members) == 1 else MergedDrafter(*members)

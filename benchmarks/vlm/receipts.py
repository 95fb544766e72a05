"""Fields read from real receipts: those of ICDAR 2019's SROIE (Huang et al.), with their published labels."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import intervals
from benchmarks.vlm.runs import ask, clear_caches
from foretell import DescribeOptions, Describer

FIELDS = ("company", "date", "total")
FIRST_UNSEEN = 501
"""The defaults were tuned on receipts with lower numbers."""

_PROMPT = "What are the company, the date and the total of this receipt? Answer in JSON."
_SCHEMA = {
    "type": "object",
    "properties": {field: {"type": "string"} for field in FIELDS},
    "required": list(FIELDS),
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Receipt:
    path: Path
    fields: Mapping[str, str]

    def score(self, text: str) -> int | None:
        """The right fields of an answer, or None if it is not a JSON object.

        A field is right if it holds the label. Case, spaces, punctuation and a currency are ignored, but no
        more digits may stand before or after a number.
        """
        try:
            given = {name.lower(): str(value) for name, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            return None
        right = 0
        for field in FIELDS:
            label = re.findall(r"[a-z0-9]", re.sub(r"^(rm|\$)", "", self.fields[field].lower()))
            pattern = r"(?<!\d)" + r"[^a-z0-9]*".join(label) + r"(?!\d)"
            right += bool(re.search(pattern, given.get(field, "").lower()))
        return right


class _Result(NamedTuple):
    right: int | None
    first_seconds: float
    seconds: float


def read_receipts(folder: Path) -> list[Receipt]:
    """`folder` holds `img` and `key`, as `data` in github.com/zzzDavid/ICDAR-2019-SROIE does."""
    keys = sorted(path for path in (folder / "key").glob("*.json") if int(path.stem) >= FIRST_UNSEEN)
    receipts = [
        Receipt(folder / "img" / f"{key.stem}.jpg", json.loads(key.read_text("utf-8"))) for key in keys
    ]
    return [receipt for receipt in receipts if all(receipt.fields.get(field) for field in FIELDS)]


def compare(describer: Describer, receipts: Sequence[Receipt]) -> None:
    """The default against the model's full resolution. Each answer starts with empty caches.

    Times are processor time, which other programs on the machine disturb less than the clock.
    """
    default = DescribeOptions(schema=_SCHEMA)
    settings = {
        "17 tiles, nothing merged": replace(default, tiles=17, merge_blank=False),
        "default": default,
        "default, nothing merged": replace(default, merge_blank=False),
    }
    results: dict[str, list[_Result]] = {name: [] for name in settings}
    for receipt in receipts:
        for name, options in settings.items():
            results[name].append(_read(describer, receipt, options))
    print(f"{len(receipts)} receipts, {len(FIELDS)} fields each, under a schema")
    baseline = next(iter(results.values()))
    for name, rows in results.items():
        _report(name, rows, baseline)


def _read(describer: Describer, receipt: Receipt, options: DescribeOptions) -> _Result:
    clear_caches(describer)
    began = time.process_time()
    run = ask(describer, receipt.path, _PROMPT, options, time.process_time)
    return _Result(receipt.score(run.text), run.first_seconds, time.process_time() - began)


def _report(name: str, rows: Sequence[_Result], baseline: Sequence[_Result]) -> None:
    right, expected = ([(row.right or 0, len(FIELDS)) for row in side] for side in (rows, baseline))
    valid = sum(row.right is not None for row in rows)
    print(f"  {name}: {valid} valid, {sum(count for count, _ in right)} fields right")
    if rows is not baseline:
        pairs = list(zip(rows, baseline, strict=True))
        time_share = intervals.ratio([(row.seconds, other.seconds) for row, other in pairs])
        sooner = intervals.ratio([(other.first_seconds, row.first_seconds) for row, other in pairs])
        print(
            f"    change {intervals.difference(right, expected)} points; {time_share} of the time; "
            f"first token {sooner}x sooner"
        )

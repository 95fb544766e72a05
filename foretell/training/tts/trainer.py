"""The drafter as it is trained. `network.py` runs the same weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.models.small_llama import norm
from foretell.training.cache import Example
from foretell.training.precision import matmul_type
from foretell.tts.drafter.network import standard
from foretell.tts.model import SpeechModel

_KEPT = 24  # of the model's likeliest tokens at each position
_ROWS = 4096  # at a time, where nothing is learned


class Student(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token, self.state = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        nn.init.eye_(self.state.weight)

    def forward(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        x = self.state(norm(hidden)) + self.token(embeddings)
        gate, up = self.up(norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Lessons:
    """Phrases end to end, with the model's distribution at each position."""

    def __init__(self, model: SpeechModel, examples: Sequence[Example], depth: int) -> None:
        config, device, self._depth = model.decoder.config, model.backend.device, depth
        self._slots, self._embeddings = model.layout.slots, standard(model.embeddings()).to(device)
        head = (
            model.checkpoint[config.lm_head_key][model.ids].float()
            * model.checkpoint[f"{config.prefix}norm.weight"]
        )
        head = (head / model.layout.temperature).to(device, matmul_type(device))
        self._heads = [head[legal.start : legal.stop] for legal in model.legal]
        self._tokens, self._hidden = (
            torch.cat([e[key] for e in examples]).to(device) for key in ("tokens", "hidden")
        )
        places = torch.cat([torch.arange(len(example["tokens"])) for example in examples])
        left = torch.cat([torch.arange(len(example["tokens"])).flip(0) for example in examples])
        self.starts = [
            ((places % self._slots == s) & (left >= depth)).nonzero()[:, 0] for s in range(self._slots)
        ]
        """By slot, the positions from which a whole draft can follow."""
        kept = min(_KEPT, model.layout.size)
        self._best = torch.empty(len(places), kept, dtype=torch.int64, device=device)
        self._chances = torch.empty(len(places), kept, device=device)
        for slot, head in enumerate(self._heads):
            for rows in torch.split((places % self._slots == slot).nonzero()[:, 0], _ROWS):
                logits, self._best[rows] = (
                    (norm(self._hidden[rows].to(head.dtype)) @ head.T).float().topk(kept)
                )
                self._chances[rows] = logits.softmax(1)

    def compare(self, student: Student, slot: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[depth] each: the cross-entropy against the model, and the chance that exact acceptance passes."""
        hidden, device, losses, overlaps = self._hidden[rows].float(), self._hidden.device, [], []
        for step in range(1, self._depth + 1):
            with torch.autocast(device.type, torch.bfloat16, matmul_type(device) is torch.bfloat16):
                hidden = student(hidden, self._embeddings[self._tokens[rows + step - 1]])
                logits = norm(hidden) @ self._heads[(slot + step) % self._slots].T
            p, log_q = (
                self._chances[rows + step],
                logits.float().log_softmax(1).gather(1, self._best[rows + step]),
            )
            losses.append(-(p * log_q).sum(1).mean())
            overlaps.append(torch.minimum(p, log_q.exp()).sum(1).mean())
        return torch.stack(losses), torch.stack(overlaps)

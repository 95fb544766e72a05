"""Training the compressor's gate.

SpecVLM trains its gate with the drafter, through Gumbel-softmax samples. Here the drafter learns to use every
operator first. The gate then minimises the expected loss exactly, on pictures that the drafter has not seen.
"""

from collections.abc import Sequence

import torch

from foretell.training.vlm.examples import Lesson
from foretell.training.vlm.trainer import Student
from foretell.vlm.compressor import GATED, gate_input

_ROW_PRICE = 1e-4  # nats for each row that the drafter must attend to
_STEPS, _RATE, _PENALTY = 300, 0.02, 1e-2  # the penalty leaves only preferences that many inputs share


def fit_gate(student: Student, lessons: Sequence[Lesson]) -> None:
    compressor, inputs, costs = student.compressor, [], []
    with torch.no_grad():
        for lesson in lessons:
            (x,) = student.rows([lesson])
            inputs.append(gate_input(x[: len(x) - len(lesson.chances) + 1], lesson.tiles))
            rows = {name: len(compressor(name, x, lesson.tiles, lesson.attention)) for name in GATED}
            costs.append([student.score(lesson, name)[0] + _ROW_PRICE * rows[name] for name in GATED])
    summaries = torch.stack(inputs)
    regrets = torch.tensor(costs, device=summaries.device)
    regrets -= regrets.mean(1, keepdim=True)
    regrets /= regrets.std().clamp_min(1e-9)
    gate = compressor.gate
    for parameter in gate.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(gate.parameters(), _RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = (gate(summaries).softmax(1) * regrets).sum(1).mean() + _PENALTY * gate.weight.square().sum()
        loss.backward()
        optimizer.step()

from types import SimpleNamespace

import pytest
import torch

from foretell import ModelError
from foretell.training import loop


def train(state, stop_at=None, scale=1.0, seed=1, muon=False):
    torch.manual_seed(0)
    model, steps = torch.nn.Linear(4, 1), []
    muon_params = [model.weight] if muon else []

    def loss(step):
        if step == stop_at:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.randn(16, 4)
        return scale * (model(x) - x.sum(1, keepdim=True)).square().mean()

    loop.fit(model, loss, 60, loop.Hyperparameters(epochs=1, batch_size=16, lr=0.1), seed, state, muon_params)
    return model.weight.detach(), steps


@pytest.mark.parametrize("muon", [False, True])
def test_an_interrupted_run_resumes_and_ends_like_an_unbroken_one(tmp_path, monkeypatch, muon):
    monkeypatch.setattr(loop, "_SAVE_SECONDS", -1)
    unbroken, _ = train(tmp_path / "a", muon=muon)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "b", stop_at=25, muon=muon)
    resumed, steps = train(tmp_path / "b", muon=muon)
    assert steps == list(range(25, 60))
    assert torch.equal(resumed, unbroken)


def test_it_finds_the_weights_of_a_linear_function(tmp_path):
    assert train(tmp_path / "a")[0][0].tolist() == pytest.approx([1] * 4, abs=0.1)


def test_another_seed_draws_other_batches(tmp_path):
    assert not torch.equal(train(tmp_path / "a")[0], train(tmp_path / "b", seed=2)[0])


def test_a_run_that_diverges_says_so(tmp_path):
    with pytest.raises(ModelError, match="diverged"):
        train(tmp_path / "a", scale=torch.nan)


def train_on_a_clock(state, monkeypatch, errors, stop_at=None):
    """Each step takes 20 s, and raises the weight by the learning rate. Returns the weight's values."""
    model, clock, seen, saved = torch.nn.Linear(1, 1, bias=False), [0.0], [], []
    torch.nn.init.zeros_(model.weight)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def loss(step):
        if step == stop_at:
            raise KeyboardInterrupt
        clock[0] += 20
        seen.append(model.weight.item())
        return -model.weight.sum()

    validation = loop.Validation(iter(errors).__next__, lambda e: saved.append((e, model.weight.item())))
    loop.fit(
        model, loss, 1000, loop.Hyperparameters(1, 1, lr=1.0), 0, state, minutes=4, validation=validation
    )
    return seen, saved, model.weight.item()


def test_minutes_end_the_run_with_its_rate_decayed_and_its_best_weights(tmp_path, monkeypatch):
    seen, saved, last = train_on_a_clock(tmp_path / "a", monkeypatch, [3, 1, 2, 4])
    assert len(seen) == 12
    assert seen[-1] - seen[-2] == pytest.approx((1 - 200 / 240) / 0.95, abs=1e-3)
    assert saved == [(3, seen[1]), (1, seen[5])]
    assert last == seen[5]


def test_a_resumed_run_keeps_its_time_and_its_best_weights(tmp_path, monkeypatch):
    unbroken, _, best = train_on_a_clock(tmp_path / "a", monkeypatch, [3, 1, 2, 4])
    with pytest.raises(KeyboardInterrupt):
        train_on_a_clock(tmp_path / "b", monkeypatch, [3, 1, 2], stop_at=10)
    assert train_on_a_clock(tmp_path / "b", monkeypatch, [4]) == (unbroken[9:], [(1, best)], best)

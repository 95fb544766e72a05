import pytest
import torch

from foretell import ModelError
from foretell.training import loop


def train(state, stop_at=None, scale=1.0, seed=1):
    torch.manual_seed(0)
    model, steps = torch.nn.Linear(4, 1), []

    def loss(step):
        if step == stop_at:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.randn(16, 4)
        return scale * (model(x) - x.sum(1, keepdim=True)).square().mean()

    loop.fit(model, loss, steps=60, rate=0.1, decay=0.0, seed=seed, state=state)
    return model.weight.detach(), steps


def test_an_interrupted_run_resumes_and_ends_like_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_SECONDS", -1)
    unbroken, _ = train(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "b", stop_at=25)
    resumed, steps = train(tmp_path / "b")
    assert steps == list(range(25, 60))
    assert torch.equal(resumed, unbroken)
    assert unbroken[0].tolist() == pytest.approx([1] * 4, abs=0.1)


def test_another_seed_draws_other_batches(tmp_path):
    assert not torch.equal(train(tmp_path / "a")[0], train(tmp_path / "b", seed=2)[0])


def test_a_run_that_diverges_says_so(tmp_path):
    with pytest.raises(ModelError, match="diverged"):
        train(tmp_path / "a", scale=torch.nan)

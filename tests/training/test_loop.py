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

"""The trained drafter's layer, on a back end's kernels."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import ModelError
from foretell.kernels import Activation, Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaConfig
from foretell.models.rope import apply_rope
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.vlm.eagle.compressor import Compressor
from foretell.vlm.eagle.shape import EPS, HEAD_SIZE, Shape

SHIPPED = SHIPPED_FOLDER / "eagle-smolvlm-500m.safetensors"


class Network:
    def __init__(self, weights: Weights, checkpoint: Checkpoint, target: Llama) -> None:
        self.backend, self._target = target.backend, target
        try:
            self.shape = Shape(**weights.settings)
            self._load(weights.tensors, checkpoint)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ModelError(f"the drafter's file does not hold a whole drafter: {error}") from error
        self._rope = self.shape.rope(min(target.config.max_positions, target.pool.rows), self.backend.device)

    def _load(self, tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        backend, shape = self.backend, self.shape
        plain = Norm(torch.ones(shape.width), None, EPS)

        def linear(name: str, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
            return backend.linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"], norm, activation)

        self._enter, self._carry = linear("enter"), linear("carry")
        self._qkv, self._out = linear("qkv", plain), linear("out")
        self._mlps = [(linear(f"up.{i}", plain, "swiglu"), linear(f"down.{i}")) for i in range(shape.mlps)]
        mean, deviation = tensors["mean"], tensors["deviation"]
        self._shift, self._scale = backend.place(-mean / deviation), backend.place(1 / deviation)
        self.vocabulary: list[int] = tensors["vocabulary"].tolist()
        head, bias = output_head(checkpoint, tensors["vocabulary"], mean, deviation)
        self.heads = [
            backend.linear(head @ weight, head @ offset + bias, plain)
            for weight, offset in (
                (tensors[f"guess.{i}.weight"], tensors[f"guess.{i}.bias"]) for i in range(1 + shape.ahead)
            )
        ]
        """From a state to the logits, over `vocabulary`, of the next token, the one after, and so on."""
        self.compressor = Compressor(shape.width).requires_grad_(False)
        self.compressor.load_state_dict({n: tensors[f"compressor.{n}"] for n in self.compressor.state_dict()})
        self.compressor.to(backend.device, backend.dtype)

    def enter(self, features: Tensor, tokens: list[int]) -> Tensor:
        """Rows from the target's features, each with the token that follows it."""
        standard = torch.addcmul(self._shift, _norm(features).flatten(1), self._scale)
        return self._enter(torch.cat([standard, self._embed(tokens)], 1))

    def carry(self, states: Tensor, tokens: list[int]) -> Tensor:
        """Rows from the drafter's own states, likewise."""
        return self._carry(torch.cat([_norm(states), self._embed(tokens)], 1))

    def factors(self, positions: list[int]) -> Tensor:
        return self._rope.freqs_cis(torch.tensor(positions, device=self.backend.device))

    def project(self, x: Tensor, factors: Tensor) -> Tensor:
        """[rows, 3, heads, size]: queries, keys and values."""
        qkv = self._qkv(x)
        apply_rope(qkv, factors)
        return qkv.view(len(x), 3, self.shape.heads, HEAD_SIZE)

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        """The rows' states."""
        x = self._out(attended, x)
        for up, down in self._mlps:
            x = down(up(x), x)
        return x

    def _embed(self, tokens: list[int]) -> Tensor:
        return _norm(self._target.embed(torch.tensor(tokens, device=self.backend.device)))


def output_head(
    checkpoint: Checkpoint, vocabulary: Tensor, mean: Tensor, deviation: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias that take the target's last hidden state, standardised, to its logits."""
    config = LlamaConfig.from_checkpoint(checkpoint)
    head = checkpoint[config.lm_head_key][vocabulary].float() * checkpoint[f"{config.prefix}norm.weight"]
    head -= head.mean(0)  # changes no probability, and keeps the logits small enough for bf16
    return head * deviation[-config.hidden_size :], head @ mean[-config.hidden_size :]


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=EPS)

"""`foretell train policy --model`: an adapter that makes a pretrained SmolVLM a policy.

The frozen tower encodes each picture once. The observation encoder is then fitted under a small head, which
costs little, and last the decoder's LoRA learns to turn its tokens and the words into actions.
"""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.decoding.jobs import complete
from foretell.kernels import Backend
from foretell.models.small_llama import rms_norm
from foretell.models.weights import Weights, fingerprint
from foretell.sim.wordings import reword
from foretell.training.data import cached, digest, progress
from foretell.training.loop import Hyperparameters, fit
from foretell.training.run import Result, Run
from foretell.training.vla.dataset import HORIZON, Dataset
from foretell.training.vla.learner import Learner, Predict, only_targets, robot_settings
from foretell.training.vla.lora import LoRADecoder, Prompts
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, normalize_instruction, policy_file
from foretell.vla.smolvlm import (
    COMPONENTS,
    Adapter,
    AdapterConfig,
    Backbone,
    Tower,
    load_adapter,
    resize_images,
)

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=4, batch_size=32, lr=3e-3, weight_decay=0.02)
WARM_START = Hyperparameters(epochs=5, batch_size=128, lr=3e-3, weight_decay=0.1)  # for each epoch above
_WARM_START_SHARE = 0.15  # of `--minutes`
LAYERS = 6
_RANK = 24
_CELLS = 2  # along a picture's edge, by default
_MIN_STEPS = 1000  # so that a small dataset gets more epochs
_QUICK_TOKENS = 4096  # in the held-out chunks that are measured during training
_DISTANCE_WEIGHT = 0.1  # the least, so that every value is drawn to its median
_PROBE_WIDTH = 256
_PCA_PATCHES = 32_768
_BRIGHTNESS_JITTER, _FEATURE_NOISE = 0.1, 0.1
_ACTION_TOKENS = 7  # of each chunk, drawn at random, that the decoder reads in a step
_WORDINGS = 2  # of each instruction in a step
_STRAY_TOKENS = 0.3  # the share of wordings that get a random token, so that an unknown word does no harm


def train(run: Run, name: str) -> Result:
    if policy_file(name) is not None:
        raise OptionError(
            f"a policy is trained from nothing or on a SmolVLM, and {name!r} is a policy already"
        )
    backbone = Backbone(name)
    depth, cell = backbone.config.num_layers, backbone.cell_size
    layers, image_size = run.layers or min(LAYERS, depth), run.image_size or _CELLS * cell
    if layers > depth:
        raise OptionError(f"--layers is at most {depth} for {name}, not {layers}")
    if image_size % cell:
        raise OptionError(f"--image-size must be a multiple of {cell} for {name}, not {image_size}")
    dataset = _dataset(run, run.horizon or HORIZON, image_size)
    config = AdapterConfig(
        model=name if backbone.checkpoint.from_hub else str(backbone.checkpoint.folder.resolve()),
        tower_layers=math.ceil(backbone.tower_layers / 2),  # later layers blur where things are
        layers=layers,
        image_size=image_size,
        rank=_RANK,
        needs_instruction=all(map(normalize_instruction, dataset.instructions)),
        **robot_settings(dataset),
    )
    torch.manual_seed(run.seed)
    adapter = Adapter(config, backbone)
    if only_targets(config.space):  # Its own tokens tell it nothing, so it does not read them.
        adapter.bins.requires_grad_(False).zero_()
    learner = AdapterLearner(run, dataset, config, backbone, adapter)
    probe_error = learner.warm_start()
    learner.fine_tune()
    result = {"moments": len(dataset.train_rows), **learner.evaluate(), "probe_error": round(probe_error, 4)}
    learner.save(model=name, result=result)
    return result


def _dataset(run: Run, horizon: int, side: int) -> Dataset:
    def resize(images: Sequence[Image]) -> np.ndarray:
        return resize_images(images, side)

    resize.__qualname__ = f"bicubic-{side}"  # the cache's key
    return Dataset(run, horizon, resize)


class AdapterLearner(Learner):
    model: Adapter

    def __init__(
        self, run: Run, dataset: Dataset, config: AdapterConfig, backbone: Backbone, adapter: Adapter
    ) -> None:
        backend = run.backend()
        if backend.dtype is torch.float16:  # in which gradients underflow
            backend = run.backend("fp32")
        super().__init__(run, dataset, config, backend.device)
        self.model, self.fingerprint = adapter.to(self.device), fingerprint(backbone.checkpoint)
        self._backbone, self._decoder = backbone, LoRADecoder(backbone, adapter, backend)
        self.quick_rows = dataset.val_rows[
            :: math.ceil(self.tokens[dataset.val_rows].numel() / _QUICK_TOKENS)
        ]
        self._distance_weights.clamp_(min=_DISTANCE_WEIGHT)
        self._states = config.standardize(dataset.states)
        self._features = self._encode_pictures(backend)

    @classmethod
    def load(cls, run: Run, name: str, weights: Weights) -> "AdapterLearner":
        config, backbone, adapter = load_adapter(name, weights)
        return cls(run, _dataset(run, config.horizon, config.image_size), config, backbone, adapter)

    @torch.no_grad()
    def _encode_pictures(self, backend: Backend) -> Tensor:
        """fp16 [rows, cells, values]. For a new adapter, it also finds the features' mean and components."""
        senses, pixels, config = self.model.senses, self.dataset.pixels, self.config
        tower = Tower(self._backbone, config.tower_layers, config.image_size, backend)
        gains = 1 + _BRIGHTNESS_JITTER * np.random.default_rng(0).uniform(-1, 1, len(pixels))

        def encode(row: int) -> Tensor:
            return complete(tower.encode((pixels[row] * gains[row]).clamp(max=255)))

        def find_components() -> dict[str, Tensor]:
            rows, count = self.dataset.train_rows, _PCA_PATCHES * COMPONENTS // len(senses.mean)
            sample = torch.stack([encode(row) for row in random.Random(0).choices(rows, k=max(count, 16))])
            mean = sample.mean(0)
            centred = (sample - mean).flatten(0, 2)
            variances, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
            components = vectors[:, -COMPONENTS:].T / variances[-COMPONENTS:].mean().clamp_min(1e-6).sqrt()
            return {"components": components, "mean": (mean @ components.T).flatten()}

        def reduce_all() -> dict[str, Tensor]:
            rows = progress(range(len(pixels)), f"Encoded %d of {len(pixels)} frames")
            return {"features": torch.stack([senses.reduce(encode(row)).half().cpu() for row in rows])}

        key = f"{self.dataset.identity}-{self.fingerprint}-{config.tower_layers}"
        if not senses.components.any():
            found = cached(self.run.work / f"components-1-{digest(key)[:16]}.safetensors", find_components)
            senses.load_state_dict(found, strict=False)
        # The mean is saved exactly, and so it tells whose components these are.
        path = self.run.work / f"features-1-{digest(key + repr(senses.mean.tolist()))[:16]}.safetensors"
        return cached(path, reduce_all)["features"]

    def _observe(self, rows: list[int], *, noisy: bool) -> Tensor:
        features, states = (
            column[rows].to(self.device, torch.float32) for column in (self._features, self._states)
        )
        if noisy:
            features += _FEATURE_NOISE * torch.randn_like(features)
            self.jitter_(states)
        observations: Tensor = self.model.senses(features, states)
        return observations

    def _wordings(self, rows: list[int], rng: random.Random, count: int) -> tuple[list[list[int]], Tensor]:
        """Up to `count` tokenized wordings of each of these rows' instructions, and which is each row's."""
        choices = self.dataset.instruction_ids[rows] * count + torch.arange(len(rows)) % count
        chosen, wording_ids = torch.unique(choices, return_inverse=True)
        texts = [self.dataset.instructions[choice // count] for choice in chosen.tolist()]
        if self.run.data is None:
            texts = [reword(text, rng) for text in texts]
        return [*map(self._backbone.tokenize, texts)], wording_ids

    def predictor(self, rows: list[int]) -> Predict:
        with torch.no_grad():
            observations = self._observe(rows, noisy=False)
        wordings, wording_ids = self._wordings(rows, random.Random(0), len(rows))

        def predict(indices: Tensor, tokens: Tensor) -> Tensor:
            used, ids = torch.unique(wording_ids[indices], return_inverse=True)
            with torch.autocast(self.device.type, enabled=False):  # The back end has its own precision.
                return self._decoder(Prompts([wordings[i] for i in used], ids, observations[indices]), tokens)

        return predict

    def decoder_params(self) -> list[nn.Parameter]:
        return list(self.model.lora.parameters())

    def _batches(self, hparams: Hyperparameters, repeats: int = 1) -> list[list[int]]:
        rows = self.dataset.train_rows
        epochs = self.run.epochs or max(HPARAMS.epochs, _MIN_STEPS * HPARAMS.batch_size // len(rows))
        return replace(self.run, epochs=repeats * epochs).batches(rows, hparams)

    def warm_start(self) -> float:
        """Train the observation encoder to give the chunk through a small head, which is then thrown away.

        Returns that head's held-out error as a share of the bins, which shows what the features can support.
        """
        senses, width = self.model.senses, self._backbone.config.hidden_size
        tasks = nn.Embedding(len(self.dataset.instructions), _PROBE_WIDTH)
        hidden, output = nn.Linear(width, _PROBE_WIDTH), nn.Linear(_PROBE_WIDTH, self.tokens.shape[1])
        probe = nn.ModuleList([senses, tasks, hidden, output]).to(self.device)
        batches = self._batches(WARM_START, WARM_START.epochs)

        def error(rows: list[int], *, noisy: bool) -> Tensor:
            task = tasks(self.dataset.instruction_ids[rows].to(self.device))
            chunks = output(functional.gelu(hidden(rms_norm(self._observe(rows, noisy=noisy)[:, -1])) + task))
            return functional.l1_loss(chunks, 2 * self.tokens[rows].to(self.device) / (BINS - 1) - 1)

        logger.info("Fitting the observation encoder")
        path = self.run.state_path("warm-start", self.dataset.identity, self.config)
        fit(
            probe,
            lambda step: error(batches[step], noisy=True),
            len(batches),
            WARM_START,
            self.run.seed,
            path,
            [param for param in senses.summary[1:-1].parameters() if param.dim() > 1],
            minutes=self.run.minutes and _WARM_START_SHARE * self.run.minutes,
        )
        return error(self.dataset.val_rows, noisy=False).item() / 2

    def fine_tune(self) -> None:
        run, batches = self.run, self._batches(HPARAMS)
        self.model.senses.requires_grad_(False).project.requires_grad_()

        def loss_fn(step: int) -> Tensor:
            rows, rng = batches[step], random.Random(f"{run.seed}-{step}")
            wordings, wording_ids = self._wordings(rows, rng, _WORDINGS)
            for wording in wordings:
                if rng.random() < _STRAY_TOKENS:
                    wording.insert(
                        rng.randint(1, len(wording)), rng.randrange(len(self._backbone.embeddings))
                    )
            tokens = self.tokens[rows].to(self.device)
            kept = (
                torch.rand_like(tokens[:, 1:], dtype=torch.float32)
                .argsort(1)[:, :_ACTION_TOKENS]
                .sort(1)
                .values
            )
            prompts = Prompts(wordings, wording_ids, self._observe(rows, noisy=True))
            slots = functional.pad(kept + 1, (1, 0))
            return self.loss(
                self._decoder(prompts, self.add_noise(tokens), kept), tokens.gather(1, slots), slots
            )

        logger.info("Training on %d frames", len(self.dataset.train_rows))
        path = run.state_path(KIND, self.dataset.identity, self.config)
        fit(
            self.model,
            loss_fn,
            len(batches),
            HPARAMS,
            run.seed,
            path,
            self.decoder_params(),
            minutes=run.minutes and (1 - _WARM_START_SHARE) * run.minutes,
            validation=self.validation(),
        )

"""`foretell train speech-drafter`: a drafter distilled from a speech model, and its groups' thresholds."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError, OptionError
from foretell.api.options import ModelOptions
from foretell.api.speak import SpeakOptions
from foretell.decoding.draft import Draft
from foretell.decoding.loop import verify
from foretell.models.small_llama import rms_norm
from foretell.models.weights import Weights, fingerprint, save_tensors
from foretell.training.data import Tensors, cache_path
from foretell.training.loop import Hyperparameters, autocast, fit, matmul_dtype
from foretell.training.run import Result, Run
from foretell.training.tts.calibration import choose_group_size, try_group_sizes
from foretell.training.tts.reports import sample_reports
from foretell.tts.drafter import KIND, DraftModel, unit_embeddings
from foretell.tts.families import load_model
from foretell.tts.groups import code_embeddings, find_thresholds
from foretell.tts.model import SpeechModel
from foretell.tts.sentences import SentenceSplitter
from foretell.tts.synthesis import Synthesizer

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=10, batch_size=256, lr=4e-3, weight_decay=0.02)
_NUM_REPORTS, _MAX_VAL_PHRASES = 2000, 120
_MAX_DEPTH = 5
_MIN_REACH = 0.1  # the probability of reaching a drafted token at which it repays its cost
_CROSS_ENTROPY_WEIGHT = 0.15  # beside the acceptance rate, which alone gives no gradient at the start
_TEMPERATURE_FACTOR = 1.4  # for the data, since group acceptance strays further than plain sampling does
_BATCH_KV_ROWS = 8192  # for the phrases that are generated together
_TOP_K, _TOP_K_ROWS = 24, 4096  # the target's probabilities kept at each position, and positions at a time


def train(run: Run) -> Result:
    sentences = sample_reports(_NUM_REPORTS, 1) if run.data is None else _read_sentences(run.data)
    backend, name = run.backend(), run.model.model or "reports"
    with torch.no_grad():
        synthesizer = Synthesizer(model := load_model(name, backend))
        phrases, model_id = list(_split_phrases(synthesizer, sentences)), fingerprint(model.checkpoint)
        examples = _generate(synthesizer, phrases, run.work / f"{KIND}-1-{model_id}")
    if not (num_val := min(_MAX_VAL_PHRASES, len(examples) // 5)):
        raise OptionError(f"the model can say {len(examples)} of the phrases, and training needs at least 5")

    torch.set_num_threads(backend.threads)
    train_set, val_set = Dataset(model, examples[num_val:]), Dataset(model, examples[:num_val])
    torch.manual_seed(run.seed)
    num_codebooks = model.layout.num_codebooks
    network = DraftMLP(model.decoder.config.hidden_size).to(backend.device)

    def loss_fn(step: int) -> Tensor:
        roots = train_set.roots[codebook := step % num_codebooks]
        batch = roots[torch.randint(len(roots), (HPARAMS.batch_size,))]
        cross_entropy, acceptance = train_set.unroll(network, codebook, batch)
        return (_CROSS_ENTROPY_WEIGHT * cross_entropy + 1 - acceptance).mean()

    num_roots = (run.epochs or HPARAMS.epochs) * sum(map(len, train_set.roots))
    steps = 1 + num_roots // (HPARAMS.batch_size * _MAX_DEPTH)
    state_path = run.state_path(KIND, model_id, sentences, steps)
    fit(network, loss_fn, steps, HPARAMS, run.seed, state_path, list(network.parameters()))

    backend.claim_threads()
    with torch.no_grad():
        rates = torch.stack([val_set.unroll(network, *pair)[1] for pair in enumerate(val_set.roots)]).mean(0)
        depth = max(int((rates.cumprod(0) > _MIN_REACH).sum()), 1)
        settings, tensors = {"depth": depth, "thresholds": [1.0] * num_codebooks}, network.state_dict()
        synthesizer.draft_model = DraftModel(Weights(KIND, model_id, settings, {}, tensors), model)
        asr = ModelOptions(device=run.model.device, threads=run.model.threads)
        trials = try_group_sizes(synthesizer, phrases[:num_val], asr)
    group_size = choose_group_size(trials)
    settings["thresholds"] = find_thresholds(code_embeddings(model), group_size)
    result = {
        "phrases": len(examples) - num_val,
        "exact_acceptance_by_depth": [round(rate, 3) for rate in rates.tolist()],
        "group_size": group_size,
        "by_group_size": {size: trial._asdict() for size, trial in trials.items()},
    }
    run.save(KIND, model_id, settings, tensors, model=name, result=result)
    return result


def _read_sentences(folder: Path) -> list[str]:
    """The sentences of every .txt file at any depth. The end of a line also ends a sentence."""
    sentences = []
    for path in sorted(folder.rglob("*.txt")):
        try:
            sentences += SentenceSplitter().push(path.read_text("utf-8-sig").replace("\n", "\n\n") + "\n\n")
        except (OSError, UnicodeDecodeError) as error:
            logger.warning("Skipping %r: %s", str(path), error)
    if not sentences:
        raise OptionError(f"{folder} holds no .txt file with text")
    return sentences


def _split_phrases(synthesizer: Synthesizer, sentences: Sequence[str]) -> Iterator[str]:
    for sentence in sentences:
        try:
            yield from synthesizer.split_phrases(sentence)
        except InputError as error:
            logger.warning("Skipping %r: %s", sentence, error)


def _generate(synthesizer: Synthesizer, phrases: Sequence[str], cache: Path) -> list[Tensors]:
    """For each phrase, the model's own `tokens` and the `hidden` state that predicted each."""
    paths = [cache_path(cache, f"{index} {phrase}") for index, phrase in enumerate(phrases)]
    missing, model = [index for index, path in enumerate(paths) if not path.exists()], synthesizer.model
    options = SpeakOptions(draft="none", temperature=min(_TEMPERATURE_FACTOR * model.layout.temperature, 1))
    while missing:
        logger.info("Sampled %d of %d phrases", len(phrases) - len(missing), len(phrases))
        batch = {}
        while missing and model.pool.used < _BATCH_KV_ROWS:
            index = missing.pop()
            batch[paths[index]] = synthesizer.new_generation(phrases[index], options, seed=index)
        synthesizer.loop.run(*batch.values())
        for path, generation in batch.items():
            generation.state.cache.length = 0  # one more pass over the whole phrase gives the hidden states
            _, _, output = verify(model, [(generation.state, generation.tokens[:-1], Draft())])
            hidden = output.hidden[len(generation.prompt) - 1 :, :-1]
            save_tensors(path, {"tokens": torch.tensor(generation.output), "hidden": hidden.bfloat16()})
            model.pool.release(generation.state.cache)
    return [load_file(path) for path in paths]


class DraftMLP(nn.Module):
    """The drafter with trainable layers. `DraftModel` runs the same weights for inference."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token, self.state = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        nn.init.eye_(self.state.weight)

    def forward(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        x = self.state(rms_norm(hidden)) + self.token(embeddings)
        gate, up = self.up(rms_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Dataset:
    """Phrases end to end, with the target's top tokens and their probabilities at each position."""

    def __init__(self, model: SpeechModel, examples: Sequence[Tensors]) -> None:
        config, checkpoint, device = model.decoder.config, model.checkpoint, model.backend.device
        head = checkpoint[config.lm_head_key][model.checkpoint_ids].float()
        head *= checkpoint[f"{config.prefix}norm.weight"]
        head = (head / model.layout.temperature).to(device, matmul_dtype(device))
        self._heads = [head[ids.start : ids.stop] for ids in model.codebooks.token_ranges]
        self._embeddings = unit_embeddings(model).to(device)
        self._tokens = torch.cat([example["tokens"] for example in examples]).to(device)
        self._hidden = torch.cat([example["hidden"] for example in examples]).to(device)
        positions = [torch.arange(len(example["tokens"])) for example in examples]
        codebooks = torch.cat(positions) % len(self._heads)
        remaining = torch.cat([phrase.flip(0) for phrase in positions])
        k = min(_TOP_K, model.layout.codebook_size)
        self._top_ids = torch.empty(len(codebooks), k, dtype=torch.int64, device=device)
        self._top_probs = torch.empty(len(codebooks), k, device=device)
        self.roots: list[Tensor] = []
        """For each codebook, its positions that a whole draft can follow."""
        for codebook, head in enumerate(self._heads):
            own = (codebooks == codebook).nonzero()[:, 0]
            self.roots.append(own[remaining[own] >= _MAX_DEPTH])
            for rows in torch.split(own, _TOP_K_ROWS):
                top = (rms_norm(self._hidden[rows].to(head.dtype)) @ head.T).float().topk(k)
                self._top_ids[rows], self._top_probs[rows] = top.indices, top.values.softmax(1)

    def unroll(self, network: DraftMLP, codebook: int, roots: Tensor) -> tuple[Tensor, Tensor]:
        """Draft along the data's tokens. Return the cross-entropy and the exact acceptance rate, by depth."""
        hidden, cross_entropies, rates = self._hidden[roots].float(), [], []
        for depth in range(1, _MAX_DEPTH + 1):
            with autocast(hidden.device):
                hidden = network(hidden, self._embeddings[self._tokens[roots + depth - 1]])
                logits = rms_norm(hidden) @ self._heads[(codebook + depth) % len(self._heads)].T
            p = self._top_probs[roots + depth]
            log_q = logits.float().log_softmax(1).gather(1, self._top_ids[roots + depth])
            cross_entropies.append(-(p * log_q).sum(1).mean())
            rates.append(torch.minimum(p, log_q.exp()).sum(1).mean())
        return torch.stack(cross_entropies), torch.stack(rates)

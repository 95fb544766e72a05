"""The fast decoder, the smaller Whisper, and the drafter that follows a lattice."""

from dataclasses import replace

import pytest

from foretell import ModelError, ModelOptions, OptionError, TranscribeOptions, Transcriber
from foretell.asr.hybrid.decoder import SHIPPED, Slot
from foretell.asr.hybrid.drafter import LatticeDrafter
from foretell.decoding.draft import Verdict
from foretell.training.asr.hybrid_data import IGNORE, to_pieces
from tests.speech import PCM, SENTENCES, finals, load, pcm, samples, spoken
from tests.tiny_whisper import write_tiny_whisper

TINY = "openai/whisper-tiny"


def parts():
    whisper = load()._recognizer.whisper
    return whisper.tokenizer.encode, whisper.fast_decoder.roles


def lattice(text):
    encode, roles = parts()
    return [
        Slot(0.98, *([(token, 0.95)] * (token != IGNORE) for token in piece[1:]))
        for piece in to_pieces(encode(text), roles)
    ]


@pytest.mark.parametrize(
    "written",
    [
        "",
        " The old",
        " The odd",  # a word replaced
        " The very old",  # one added
        " The",
        " The Kubernetes",  # one of several tokens
    ],
)
def test_the_draft_rejoins_after_a_patch(written):
    encode, roles = parts()
    drafter = LatticeDrafter(lattice(" The old train left. It didn't stop"), roles, 2)
    before = {"": " The old", " The": " old"}.get(written, "")
    wanted = encode(f"{before} train left. It didn't")
    assert len(drafter.propose([0, 0, *encode(written)], 16).match(wanted)) == len(wanted)


def test_the_draft_skips_a_word_that_whisper_left_out():
    encode, roles = parts()
    drafter = LatticeDrafter(lattice(" The old train left the station"), roles, 0)
    assert len(drafter.propose(encode(" The train"), 16).match(encode(" left the station"))) == 3


def test_a_word_with_no_slot_does_not_use_up_a_confident_one():
    encode, roles = parts()
    slots = lattice(" He saw light under it")
    slots[2] = Slot(0.98, [(*encode(" light"), 1.0)], [], [])
    assert LatticeDrafter(slots, roles, 0).propose(encode(" He saw a"), 1).tokens == encode(" light")


def test_the_draft_skips_a_slot_that_echoes_a_long_word():
    encode, roles = parts()
    slots = lattice(" He was visiting another town")
    slots.insert(3, Slot(0.98, [(*encode("iting"), 0.6)], [], []))
    assert LatticeDrafter(slots, roles, 0).propose(encode(" He was visiting"), 1).tokens == encode(" another")


def test_whisper_s_tokens_after_a_rejected_node_revise_the_next_draft():
    encode, roles = parts()
    drafter = LatticeDrafter(lattice(" The odd train lift the station"), roles, 0)
    draft = drafter.propose(encode(" The"), 3)
    assert draft.tokens == encode(" odd train lift")
    drafter.observe(Verdict(draft, [0], encode(" old train left the"), None, None))
    assert len(drafter.propose(encode(" The old"), 12).match(encode(" train left"))) == 2


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_fast_decoder_saves_passes_and_changes_nothing(precision):
    drafted, plain = (
        load(precision=precision).transcribe(samples(), TranscribeOptions(draft=draft))
        for draft in ("auto", "none")
    )
    assert load(precision=precision).info.drafter == "hybrid"
    assert [replace(s, confidence=0) for s in drafted.segments] == [
        replace(s, confidence=0) for s in plain.segments
    ]
    assert drafted.stats.tokens == plain.stats.tokens
    assert drafted.stats.passes < 0.75 * plain.stats.passes


def test_a_smaller_whisper_drafts_for_a_larger_one():
    with Transcriber(ModelOptions(drafter=TINY, precision="fp32", device="cpu")) as pair:
        drafted, plain = (pair.transcribe(samples(), TranscribeOptions(draft=d)) for d in ("auto", "none"))
        live = finals(pair.stream([pcm()], PCM))
        assert pair._recognizer.whisper.draft_model.decoder.pool.used == 0
    assert (drafted.text, drafted.stats.tokens) == (plain.text, plain.stats.tokens)
    assert drafted.stats.passes < 0.75 * plain.stats.passes
    assert spoken(*(final.text for final in live)) == spoken(*SENTENCES)


def test_another_checkpoint_drafts_without_the_fast_decoder_and_says_so():
    assert load(TINY).info.drafter.startswith("model-free")
    with pytest.raises(OptionError, match="draft 'hybrid' needs a file from `foretell train hybrid`"):
        load(TINY).transcribe(samples(), TranscribeOptions(draft="hybrid"))


def test_a_drafter_that_does_not_fit_is_refused(tmp_path):
    write_tiny_whisper(tmp_path)
    for drafter, message in [
        (SHIPPED, "was trained for openai/whisper-base"),
        (TINY, "vocabularies differ"),
        (tmp_path / "missing.safetensors", "cannot read"),
        (tmp_path / "model.safetensors", "not a whole file from `foretell train`"),
    ]:
        with pytest.raises(ModelError, match=message):
            Transcriber(ModelOptions(model=str(tmp_path), drafter=str(drafter)))

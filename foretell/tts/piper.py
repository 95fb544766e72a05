"""Piper voices: finding their files, and turning sentences into phonemes and then into sound.

The package piper-tts supplies the phonemizers, and eSpeak NG within it. Both are under the GPL, version 3 or
later, so they are imported only when such a voice is loaded.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from babel import Locale
from babel.core import get_global
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.api.speak import OUTPUT_RATE, SpeakOptions, voice_name
from foretell.decoding.jobs import Job, Meter
from foretell.kernels import rng
from foretell.models.checkpoint import read_json
from foretell.models.download import download_progress
from foretell.models.hub_cache import cache_folder, first_line, repair_cached_file
from foretell.tts.session import Recording
from foretell.tts.text import check_script, normalize_text
from foretell.tts.vits import Scales, Vits

REPOSITORY = "rhasspy/piper-voices"

_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
_MAX_PHONEMES = 400  # in a phrase. The voices are trained on shorter ones, and slur much longer ones.
_FOREIGN_SHARE = 0.5  # of a sentence's letters. Below it, the phonemizer spells a foreign word out.
# Noise scales that replace a voice's own. This one gave fewer word errors on LibriSpeech's training texts.
_NOISE_SCALES = {"en_US-ljspeech-medium": 0.333}
_SCRIPTS = {
    **dict.fromkeys(("Hans", "Hant"), ("CJK",)),
    **{"Jpan": ("CJK", "HIRAGANA", "KATAKANA"), "Kore": ("HANGUL",), "Beng": ("BENGALI",)},
}
_MARKS = frozenset(" .,:;!?-ˈˌːʲ")


def is_piper(name: str) -> bool:
    return name.endswith(".onnx") or _NAME.fullmatch(name) is not None


def find_files(name: str) -> tuple[Path, Path]:
    """A voice's model and configuration. One from the hub is downloaded, unless it is cached."""
    if not (parts := _NAME.fullmatch(name)):
        if not (model := Path(name).expanduser()).is_file():
            raise ModelError(f"there is no file {name}")
        return model, Path(f"{model}.json")
    file = f"{parts[2]}/{parts[1]}/{parts[3]}/{parts[4]}/{name}.onnx"
    config = _download(name, f"{file}.json")
    return _download(name, file), config


def _download(name: str, file: str) -> Path:
    if not isinstance(path := try_to_load_from_cache(REPOSITORY, file), str):
        try:
            with download_progress(Path(file).name) as bar:
                path = hf_hub_download(REPOSITORY, file, tqdm_class=bar)
        except Exception as error:  # the hub's errors share no base class with those of its HTTP client
            reason = first_line(error)
            raise ModelError(f"the hub did not supply the voice {name} of {REPOSITORY}: {reason}") from error
    repair_cached_file(REPOSITORY, Path(path).parents[file.count("/")], file)
    return Path(path)


class PiperVoice:
    """A loaded, warm voice, shared by all streams."""

    def __init__(self, name: str, threads: int) -> None:
        import piper

        model, config = find_files(name)
        settings = read_json(config, name)
        try:
            self.config = piper.PiperConfig.from_dict(settings)
            # Only its phonemizers are used, so it gets no session.
            self.front_end = piper.PiperVoice(None, self.config, download_dir=cache_folder())
            code = settings.get("language", {}).get("family") or self.config.espeak_voice
            self.language: str = re.split("[-_]", code.replace("cmn", "zh"))[0]
            self.front_end.phonemize("1")
            self.vits = Vits(model, threads)
            noise = _NOISE_SCALES.get(voice_name(name), self.config.noise_scale)
            self.scales = Scales(noise, self.config.length_scale, self.config.noise_w_scale)
            ids = self.front_end.phonemes_to_ids([])
            list(self.vits.decode(self.vits.encode(8 * ids, self.scales, speaker=0, seed=0)))
        except ImportError as error:
            extra = f"piper-tts[{self.language}]"
            raise ModelError(f"the phonemizer of {name} needs {error.name}: install {extra}") from error
        except Exception as error:  # protobuf, ONNX Runtime and eSpeak NG share no base class
            raise ModelError(f"cannot load {name} as a Piper voice: {error!r:.300}") from error
        script = f"{get_global('likely_subtags').get(self.language, 'en_Latn')}".split("_")[1]
        own = _SCRIPTS.get(script) or (Locale("en").scripts[script].upper(),)
        self.scripts = tuple(dict.fromkeys((*own, "LATIN")))

    def phonemize(self, text: str) -> list[str]:
        """The phonemes of normalized text. Those that the voice was not trained on are left out."""
        known = self.config.phoneme_id_map
        parts = self.front_end.phonemize(text)
        return [phoneme for part in parts for phoneme in (" ", *part) if phoneme in known][" " in known :]

    def speaker_id(self, speaker: str) -> int:
        """The number of one of a voice's speakers. The empty name is its default one."""
        speakers = self.config.speaker_id_map
        if speaker and speaker not in speakers:
            names = ", ".join([*speakers][:10]) + ", ..." * (len(speakers) > 10)
            raise OptionError(f"the voice has no speaker {speaker!r}; it has {names or 'only one'}")
        return speakers.get(speaker, self.config.default_speaker_id)


class PiperSession:
    output_rate = OUTPUT_RATE

    def __init__(self, voice: PiperVoice, speaker: str, options: SpeakOptions) -> None:
        self.sample_rate = voice.config.sample_rate
        self._voice, self._speaker, self._seed = voice, voice.speaker_id(speaker), options.seed
        self._scales = voice.scales._replace(noise=options.temperature or voice.scales.noise)
        self._num_phrases = 0

    def split_phrases(self, sentence: str) -> list[list[str]]:
        if not (text := normalize_text(sentence, self._voice.language)):
            return []
        check_script(text, self._voice.scripts, _FOREIGN_SHARE)
        # Without a full stop, a heading or a single word would end as if it were cut off.
        phonemes, phrases = self._voice.phonemize(text + "." * text[-1].isalnum()), []
        if _MARKS.issuperset(phonemes):
            raise InputError("this voice has no sounds for the text")
        while len(phonemes) > _MAX_PHONEMES:
            ends = range(_MAX_PHONEMES // 2, _MAX_PHONEMES)
            end = max(ends, key=lambda end: (phonemes[end] == " ", phonemes[end - 1] in ",.;:", end))
            phrases.append(phonemes[:end])
            phonemes = phonemes[end:]
        return [*phrases, phonemes]

    def synthesize(self, phrases: Sequence[list[str]], recording: Recording, meter: Meter) -> Job[bool]:
        vits = self._voice.vits
        for phonemes in phrases:
            self._num_phrases += 1
            ids = self._voice.front_end.phonemes_to_ids(phonemes)
            latents = vits.encode(
                ids, self._scales, self._speaker, rng.position_key(self._seed, self._num_phrases)
            )
            # The ids are a start mark, the phonemes and an end mark, with padding between them.
            frames = np.cumsum(latents.durations)[np.linspace(1, len(ids) - 2, len(phonemes) + 1, dtype=int)]
            starts = recording.seconds + frames * vits.frame_samples / self.sample_rate
            recording.onsets += [
                t for t, p in zip(starts.tolist(), phonemes, strict=False) if p not in _MARKS
            ]
            for samples in vits.decode(latents):
                if not np.isfinite(samples).all():
                    raise ModelError("the model's output is not finite")
                recording.write(samples)
                yield None
            recording.end_phrase()
        return True

    def count_sounds(self, text: str) -> int:
        phonemes = self._voice.phonemize(normalize_text(text, self._voice.language))
        return sum(phoneme not in _MARKS for phoneme in phonemes)

"""The voices that a process has loaded, and how a request chooses among them."""

from collections.abc import Sequence

from foretell.api.errors import OptionError
from foretell.api.speak import OPENAI_VOICES, SpeakOptions, voice_name
from foretell.kernels import Backend
from foretell.tts.piper import PiperSession, PiperVoice, is_piper
from foretell.tts.session import Session
from foretell.tts.synthesis import SpeechSession, Synthesizer


class Catalogue:
    """Build it on the model's thread."""

    def __init__(self, model: str, backend: Backend, others: Sequence[str], drafter: str | None) -> None:
        if drafter and is_piper(model):
            raise OptionError(
                f"{model} is a Piper voice, which has no tokens to draft: name the drafter's model too, such "
                "as `reports`"
            )
        sources: dict[str, str] = {}
        for source in (model, *others):
            if sources.setdefault(name := voice_name(source), source) != source:
                raise OptionError(f"the voices {sources[name]} and {source} would both be called {name}")
        self.voices: dict[str, PiperVoice | Synthesizer] = {
            name: PiperVoice(source, backend.threads)
            if is_piper(source)
            else Synthesizer.load(source, backend, drafter if source == model else None)
            for name, source in sources.items()
        }
        self.default = self.voices[voice_name(model)]

    def start_session(self, options: SpeakOptions) -> Session:
        name, _, speaker = (options.voice or "").partition("#")
        voice = self._find(name) if name else self.default
        if isinstance(voice, PiperVoice):
            return PiperSession(voice, speaker, options)
        if speaker:
            raise OptionError(f"the voice has no speaker {speaker!r}; it has only one")
        return SpeechSession(voice, options)

    def _find(self, name: str) -> PiperVoice | Synthesizer:
        if name in self.voices:
            return self.voices[name]
        if name.lower() in OPENAI_VOICES:  # They name no language, so they keep to the default voice's.
            alike = [voice for voice in self.voices.values() if voice.language == self.default.language]
            return alike[OPENAI_VOICES.index(name.lower()) % len(alike)]
        raise OptionError(
            f"voice {name!r} is not loaded; choose {', '.join(self.voices)}, or one of OpenAI's names"
        )

"""Speech generation in this process."""

from collections.abc import Iterable

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.api.speak import SpeakEvent, SpeakInput, SpeakOptions
from foretell.kernels import Backend
from foretell.models.weights import fitting_weights
from foretell.pipelines.outbox import Outbox, Stream
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.voice_stream import VoiceStream
from foretell.tts.drafter.network import KIND, SHIPPED
from foretell.tts.drafts import Drafts
from foretell.tts.loading import DEFAULT_MODEL, load_codec, load_model
from foretell.tts.synthesis import Synthesizer, Voice

_UNREAD_EVENTS = 16  # beyond these, the next sentence is not started


class Speaker(Pipeline):
    """A loaded, warm speech model. Many streams may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        if (options.head, options.language_model) != (None, None):
            raise OptionError("a speech generator takes no head or language model")
        super().__init__(options, DEFAULT_MODEL)

        def load(name: str, backend: Backend) -> Synthesizer:
            model = load_model(name, backend)
            drafts = Drafts(model, fitting_weights(model.checkpoint, KIND, SHIPPED, options.drafter))
            return Synthesizer(model, load_codec(model.layout, backend), drafts)

        self._synthesizer = synthesizer = self._load(load)
        self.info = self._info(synthesizer.drafts.name, (synthesizer.model.layout.codec,))

    def speak(
        self, text: str | Iterable[SpeakInput], options: SpeakOptions = SpeakOptions()
    ) -> Stream[SpeakEvent]:
        """Say a whole text, or its pieces, which are read on another thread."""
        outbox = Outbox[SpeakEvent](_UNREAD_EVENTS)
        stream = VoiceStream(self._engine, Voice(self._synthesizer, options), outbox)
        stream.start(iter([text] if isinstance(text, str) else text), strict=options.strict)
        return Stream(outbox)

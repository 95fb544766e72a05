"""A Piper voice: how well it is understood, and how fast it is beside Piper's own package."""

import random
import time
from pathlib import Path

import numpy as np
import piper

from benchmarks import intervals
from benchmarks.asr.corpus import count_errors, read_clips
from benchmarks.tts.synthesis import say
from foretell import Client, ModelOptions, Speaker, TranscribeOptions, Transcriber
from foretell.services.config import ServerOptions, select_applications
from foretell.services.launcher import launch
from foretell.tts.piper import find_files
from foretell.tts.sentences import SentenceSplitter

_TWENTY_WORDS = SentenceSplitter().push(
    "The morning train to the coast leaves from the second platform, and it usually arrives there a little "
    "before nine. I have moved your appointment to Thursday afternoon because the doctor will be away for "
    "most of the coming week. If the light on the router keeps blinking, unplug it for half a minute and "
    "then try the connection again. Most people find that a short walk after lunch helps them think more "
    "clearly during the rest of the day. Your order left our warehouse this morning and should reach you by "
    "Friday unless the weather closes the mountain road. "
)


def word_errors(model: ModelOptions, data: Path, count: int) -> None:
    clips = [
        clip for name in ("speech-eval", "speech-varied") for clip in read_clips(data / name, language="en")
    ]
    texts = [clip.text for clip in random.Random(0).sample(clips, count)]
    with Speaker(model) as speaker, Transcriber(ModelOptions(threads=model.threads)) as transcriber:
        results = [say(speaker, text) for text in texts]
        heard = [result.transcribe(transcriber, TranscribeOptions()) for result in results]
        recognizer = " with ".join((transcriber.info.model, *transcriber.info.helpers))
        print(f"{speaker.info.model}, transcribed by {recognizer}")
    errors = [*map(count_errors, texts, heard)]
    print(
        f"{count} transcripts, {sum(words for _, words in errors)} words: WER {intervals.ratio(errors, 100)}%"
    )
    print(f"{sum(result.failed for result in results)} refused")


def speed(model: ModelOptions, rounds: int) -> None:
    """The three take turns. Piper's package gives a sentence's audio all at once."""
    options = ServerOptions(applications=select_applications(["tts"]), grpc_port=0, http_port=0, model=model)
    with Speaker(model) as speaker, launch(options) as server, Client(server.grpc_address) as client:
        peer = piper.PiperVoice.load(*find_files(speaker.info.model))

        def time_peer(text: str) -> float:
            began = time.perf_counter()
            list(peer.synthesize(text))
            seconds = time.perf_counter() - began
            time.sleep(0.1)  # Its threads spin for a while after a run.
            return seconds

        texts = [_TWENTY_WORDS[0], *_TWENTY_WORDS * rounds]  # The first warms each side up.
        runs = [(time_peer(t), say(speaker, t, seed=n), say(client, t, seed=n)) for n, t in enumerate(texts)]
        print(f"{speaker.info.model}, {speaker.info.threads} threads, {len(texts) - 1} sentences of 20 words")
    peers, local, served = zip(*runs[1:], strict=True)
    print(f"Piper's package: first audio and whole sentence in {1000 * np.median(peers):.0f} ms")
    for name, results in {"In process": local, "Over gRPC": served}.items():
        firsts, wholes = [r.first_audio for r in results], [r.seconds for r in results]
        duration = sum(len(r.samples) / r.rate for r in results)
        print(f"{name}: first audio in {1000 * np.median(firsts):.0f} ms, worst {1000 * max(firsts):.0f}")
        print(
            f"  which is {intervals.ratio([*zip(firsts, wholes, strict=True)])} of the whole sentence's time"
        )
        print(f"  {intervals.ratio([*zip(peers, wholes, strict=True)])}x the speed of Piper's package")
        print(
            f"  {duration / sum(wholes):.1f} times real time; {sum(r.stalled for r in results)} would stall"
        )

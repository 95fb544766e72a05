import gc
import itertools
import queue
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from foretell import (
    Done,
    Final,
    Flush,
    Flushed,
    InputError,
    ModelOptions,
    Partial,
    TranscribeOptions,
    Transcriber,
    UnavailableError,
)
from tests.speech import (
    PCM,
    SENTENCES,
    cut,
    finals,
    idle,
    load,
    noise,
    patiently,
    pcm,
    results,
    samples,
    silence,
    spoken,
    to_pcm,
    wait_until,
)

TINY = "openai/whisper-tiny"


def test_partials_settle_and_each_utterance_has_one_final():
    events = list(load().stream(patiently(load(), pcm()), PCM))
    assert [spoken(final.text) for final in finals(events)] == [spoken(s) for s in SENTENCES]
    assert [final.language for final in finals(events)] == ["en"] * 3
    assert isinstance(events[-1], Done)
    assert events[-1].stats.tokens == sum(final.stats.tokens for final in finals(events))

    groups = [
        list(group)
        for is_partial, group in itertools.groupby(events, lambda e: isinstance(e, Partial))
        if is_partial
    ]
    for index, (partials, final) in enumerate(zip(groups, finals(events), strict=True)):
        # The stream's first partial also waits for enough speech to detect the language.
        assert partials[0].end - final.segments[0].start < (0.6 if index else 1.0)
        assert len(partials) >= 2 * (final.end - final.start)
        assert all(b.settled.startswith(a.settled) for a, b in itertools.pairwise(partials))
        assert len(spoken(partials[-1].settled)) >= 5
        assert spoken(partials[-1].settled + partials[-1].tentative) == spoken(final.text)


def test_with_a_named_language_the_first_partial_does_not_wait_for_detection():
    events = list(load().stream(patiently(load(), pcm(0, 3.4)), PCM, TranscribeOptions(languages=("en",))))
    assert events[0].end - finals(events)[0].segments[0].start < 0.6


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_drafts_save_passes_and_change_no_text(precision):
    transcriber = load(TINY, precision)
    drafted, plain = (
        list(transcriber.stream(patiently(transcriber, pcm(3.4, 7.6)), PCM, TranscribeOptions(draft=draft)))
        for draft in ("hypothesis", "none")
    )
    assert [f.text for f in finals(drafted)] == [f.text for f in finals(plain)]
    assert drafted[-1].stats.tokens == plain[-1].stats.tokens
    assert drafted[-1].stats.passes < 0.8 * plain[-1].stats.passes


@pytest.mark.parametrize("size", [1, 3, 321, 3200, 100_001])
def test_finals_do_not_depend_on_the_chunks(size):
    data, options = pcm(0, 7.6), TranscribeOptions(words=True)
    assert results(load().stream(cut(data, size), PCM, options)) == results(
        load().stream([data], PCM, options)
    )


@pytest.mark.parametrize("offset", range(0, 512, 128))
def test_the_last_word_survives_a_stream_that_stops_on_it(offset):
    (final,) = finals(load().stream([to_pcm(silence(offset / 16000), samples(0, 2.7))], PCM))
    assert spoken(final.text)[-1] == "station"


def test_a_flush_in_mid_speech_gives_a_final_and_the_stream_goes_on():
    events = [
        e
        for e in load().stream([Flush(), pcm(3.4, 5.6), Flush(), pcm(5.6)], PCM)
        if not isinstance(e, Partial)
    ]
    assert [type(event) for event in events] == [Flushed, Final, Flushed, Final, Final, Done]
    assert (events[0].time, events[1].end, events[2].time) == (0, 2.2, 2.2)
    assert spoken(*(final.text for final in finals(events))) == spoken(*SENTENCES[1:])


def test_speech_with_no_pauses_is_cut_and_complete():
    run = [samples(0.3, 2.72), samples(3.82, 7.15), samples(8.52, 11.05)]
    found = finals(load().stream([to_pcm(*run * 5)], PCM))
    assert len(found) > 1
    assert all(final.end - final.start <= 24 for final in found)
    assert len(spoken(*(final.text for final in found))) == pytest.approx(5 * len(spoken(*SENTENCES)), abs=2)


@pytest.mark.parametrize("seed", range(4))
def test_a_burst_of_noise_amid_silence_has_no_text(seed):
    assert finals(load().stream([to_pcm(noise(seed))], PCM)) == []


def test_speech_after_a_long_silence_is_heard_at_the_right_time():
    first, second = finals(load().stream([pcm(0, 3.2), *[to_pcm(silence(1))] * 400, pcm(0, 3.2)], PCM))
    assert first.text == second.text
    assert second.segments[0].end - first.segments[0].end == pytest.approx(403.2, abs=0.1)


def test_times_do_not_creep_and_memory_does_not_grow():
    period = to_pcm(samples(0, 1.95), silence(1.05))
    stream = load(TINY).stream(itertools.repeat(period, 200), PCM, TranscribeOptions(languages=("en",)))
    drifts, held = [], {}
    tracemalloc.start()
    try:
        for final in (event for event in stream if isinstance(event, Final)):
            drifts.append(final.segments[0].start - 3 * len(drifts))
            if len(drifts) in (50, 190):
                gc.collect()
                held[len(drifts)] = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(drifts) == 200
    assert max(drifts) - min(drifts) < 0.15
    assert held[190] - held[50] < 3e6  # the audio between them is 27 MB


def test_streams_side_by_side_equal_their_solo_results():
    inputs = [pcm(), to_pcm(silence(11)), pcm(3.4), pcm(8)] * 4  # more than the KV pool holds at once

    def run(data):
        return results(load().stream(cut(data, 3200), PCM))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert list(pool.map(run, inputs)) == [run(data) for data in inputs[:4]] * 4


def test_closing_frees_the_work_and_harms_no_other_stream():
    transcriber, chunks = load(), queue.Queue()
    chunks.put(pcm(0, 2))
    with (
        transcriber.stream([pcm()], PCM) as healthy,
        transcriber.stream(iter(chunks.get, None), PCM) as doomed,
    ):
        assert isinstance(next(doomed), Partial)
        threading.Timer(0, doomed.close).start()
        assert list(doomed) == []
        assert spoken(*(final.text for final in finals(healthy))) == spoken(*SENTENCES)
    chunks.put(None)
    wait_until(lambda: idle(transcriber) and transcriber._recognizer.whisper.decoder.pool.used == 0)


def test_a_consumer_that_stops_reading_stops_the_input():
    taken = itertools.count()
    with load(TINY).stream((pcm(0, 3.6) for _ in taken), PCM) as stream:
        wait_until(lambda: len(stream._events._queue) == 4 and stream._events.idle)
        assert next(taken) <= 10


def test_text_before_a_fault_arrives_before_the_error():
    stream = load().stream([pcm(0, 2.9), b"\0"], PCM)
    assert spoken(next(e for e in stream if isinstance(e, Final)).text) == spoken(SENTENCES[0])
    with pytest.raises(InputError, match="truncated"):
        next(stream)


def test_a_resumed_stream_has_no_gap_and_its_times_run_on():
    whole = finals(load().stream([pcm()], PCM))
    start = round(whole[0].end * 16000)
    resumed = finals(load().stream([pcm()[2 * start :]], PCM, start_sample=start))
    assert [spoken(f.text) for f in resumed] == [spoken(f.text) for f in whole[1:]]
    assert [f.end for f in resumed] == pytest.approx([f.end for f in whole[1:]], abs=0.1)


def test_a_closed_model_says_so():
    with Transcriber(ModelOptions(model=TINY)) as transcriber:
        pass
    with pytest.raises(UnavailableError, match="closed"):
        transcriber.transcribe(samples())


def test_a_final_is_written_during_the_pause_that_ends_it():
    transcriber, passes = load(), []

    def chunks():
        yield from patiently(transcriber, to_pcm(samples(0, 2.75), silence(0.5)))
        passes.append(step.call_count)
        yield to_pcm(silence(1))

    loop = transcriber._recognizer.whisper.loop
    with mock.patch.object(loop, "step", wraps=loop.step) as step:
        (final,) = finals(transcriber.stream(chunks(), PCM))
    assert passes == [step.call_count]
    assert spoken(final.text) == spoken(SENTENCES[0])
    assert final.model == final.segments[0].model == "openai/whisper-base"
    assert 0 < final.segments[0].no_speech_prob < 0.3


def test_a_pause_that_does_not_last_leaves_no_trace_in_the_final():
    data, options = to_pcm(samples(0, 2.75), silence(0.4), samples(3.8, 7.6)), TranscribeOptions(words=True)
    early = results(load().stream(patiently(load(), data), PCM, options))
    assert [spoken(final.text) for final in early] == [spoken(*SENTENCES[:2])]
    assert early == results(load().stream([data], PCM, options))

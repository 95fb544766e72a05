"""The load generator's arithmetic on made-up times, and its bookkeeping against the recording server."""

import socket

import pytest
from grpc import StatusCode

from foretell import Final, OptionError, Partial, Segment, Stats, UnavailableError
from foretell.client.load import generator, playlist
from foretell.client.load.generator import measure
from foretell.client.load.results import Level, Percentiles, Targets, Timeline, search
from tests.speech import SAMPLE, pcm

PARTIAL = Partial(settled="", tentative="a", start=0, end=0)
SECOND = playlist.BYTES_PER_SECOND
CLIP = b"\x01\x02" * 1600


def final(*spans):
    segments = tuple(Segment(text="a", start=s, end=e, confidence=1, language="en") for s, e in spans)
    fields = {"language": "en", "start": 0, "end": 99, "confidence": 1, "words": (), "stats": Stats()}
    return Final(text="a" * len(spans), segments=segments, **fields)


def timeline(*arrivals):
    timeline = Timeline()
    for time, event in arrivals:
        timeline.record(event, time)
    return timeline.finals, timeline.gaps


def level(streams=1, final=1.0, gap=1.0, lag=0.0, **fields):
    return Level(
        streams=streams,
        final=Percentiles.of([final]),
        gap=Percentiles.of([gap]),
        lag=Percentiles.of([lag]),
        **fields,
    )


def test_delays_count_from_the_words_and_gaps_stop_at_the_last():
    partials = [(time, PARTIAL) for time in (1.5, 2.0, 4.0, 5.5)]
    assert timeline(*partials, (6.0, final((1, 3), (3.5, 5)))) == ([1.0], [0.5, 0.5, 2.0, 1.0])


def test_an_utterance_without_partials_is_one_gap():
    assert timeline((5.0, final((1, 4)))) == ([1.0], [3.0])


def test_a_late_partial_does_not_count_for_the_next_utterance():
    assert timeline((4.0, PARTIAL), (4.5, final((1, 2))), (7.0, final((3, 6)))) == ([2.5, 1.0], [1.0, 3.0])


def test_noise_and_empty_partials_are_not_measured():
    empty = Partial(settled="", tentative="", start=0, end=0)
    assert timeline((1.0, PARTIAL), (2.0, final()), (4.0, empty), (6.0, final((3, 5)))) == ([1.0], [2.0])


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(100, 0, -1)) == Percentiles(count=100, p50=50, p95=95, worst=100)
    assert Percentiles.of([3, 1, 2]) == Percentiles(count=3, p50=2, p95=3, worst=3)
    assert Percentiles.of([]) is None


def test_the_targets_are_on_p95_of_finals_and_the_worst_gap():
    one_slow = Percentiles.of([1.0] * 99 + [9.0])
    assert Level(streams=1, final=one_slow, gap=one_slow, lag=None).misses(Targets()) == [
        "partials were too far apart"
    ]
    assert level(final=1.5, gap=1.5).misses(Targets()) == []
    silent = Level(streams=1, final=None, gap=None, lag=None)
    for missed in (level(final=1.6), level(refused=1), level(errors=("lost",)), silent):
        assert len(missed.misses(Targets())) == 1


@pytest.mark.parametrize(
    ("lags", "valid"), [([0.01] * 99 + [0.2], True), ([0.01] * 99 + [0.3], False), ([0.06] * 100, False)]
)
def test_a_stall_or_a_steady_lag_spoils_a_run(lags, valid):
    assert Level(streams=1, final=None, gap=None, lag=Percentiles.of(lags)).valid is valid


@pytest.mark.parametrize("most", range(20))
def test_the_search_finds_the_limit_and_repeats_no_level(most):
    capacity = search(lambda streams: level(streams, final=1 + (streams > most)), Targets())
    tried = [level.streams for level in capacity.levels]
    assert (capacity.streams, capacity.valid) == (most, True)
    assert most + 1 in tried
    assert len(set(tried)) == len(tried) <= 2 * most.bit_length() + 1


def test_the_search_stops_when_the_generator_falls_behind():
    capacity = search(lambda streams: level(streams, lag=streams >= 8), Targets())
    assert (capacity.streams, capacity.valid, capacity.levels[-1].streams) == (4, False, 8)


def test_clips_repeat_with_silence_after_each_and_the_last_is_cut():
    a, b, pause = b"a" * (SECOND // 4), b"b" * SECOND, bytes(SECOND)
    messages = list(playlist.messages([a, b], 5, 1))
    assert b"".join(messages) == a + pause + b + pause + a + pause + b[: SECOND // 2] + pause
    assert {len(message) for message in messages} == {SECOND // 10}


def test_streams_start_at_different_clips_and_times():
    clips = [bytes([n]) * 3 * SECOND for n in range(6)]
    assert [playlist.rotation(clips, n, 3)[0][0] for n in range(3)] == [0, 2, 4]
    assert [playlist.rotation(clips[:2], n, 3)[0][0] for n in range(3)] == [0, 1, 0]
    assert sorted(playlist.rotation(clips, 1, 3)) == clips
    assert [playlist.start_delay(clips, n, 4, 60, 1) for n in range(4)] == [0, 1, 2, 3]
    assert playlist.start_delay(clips, 1, 2, 6, 1) == 0.5


def test_only_what_can_be_played_is_kept():
    assert playlist.read_clips([SAMPLE], 2) == [pcm(end=2)]


def test_streams_refusals_and_errors_are_counted_and_nothing_is_flushed(speech_server):
    full, broken = (
        (StatusCode.RESOURCE_EXHAUSTED, "overloaded", "full"),
        (StatusCode.INTERNAL, "model", "broken"),
    )
    speech_server.faults = [full, full, broken]  # the first is for the opening probe
    speech_server.replies = [final((0, 0.1))]
    result = measure(speech_server.address, [CLIP], 4, 0.1)
    assert (result.streams, result.refused, result.errors) == (4, 1, ("broken",))
    assert (result.final.count, result.gap.count, speech_server.flushes) == (2, 2, 0)
    assert sum(len(chunk.data) for chunk in speech_server.audio) == 2 * (len(CLIP) + SECOND)
    assert result.lag.count > 0


def test_a_stream_that_is_never_finished_is_an_error(speech_server, monkeypatch):
    monkeypatch.setattr(generator, "_FINISH_TIMEOUT", 0)
    speech_server.faults = ["never_reads"]
    with pytest.raises(UnavailableError, match="had not finished"):
        measure(speech_server.address, [CLIP], 1, 0.1)


def test_a_wrong_option_or_address_ends_the_run_at_once(speech_server):
    speech_server.faults = [(StatusCode.INVALID_ARGUMENT, "option", "no such language")]
    with pytest.raises(OptionError, match="no such language"):
        measure(speech_server.address, [CLIP], 1, 1000)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="no connection"):
            measure(f"127.0.0.1:{unused.getsockname()[1]}", [CLIP], 1, 1000)

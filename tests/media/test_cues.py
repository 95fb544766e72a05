import random
from dataclasses import replace
from itertools import pairwise

import pytest

from foretell.api.events import Done, Final, Segment, Stats, Transcript, Word
from foretell.asr.segments import split_segments
from foretell.media.cues import CueBuilder, SubtitleOptions, channel_tag
from foretell.media.subtitles import SubtitleWriter, format_subtitles

VOCABULARY = "I the a of and so but we think meeting really transcription yeah okay data know".split()  # noqa: SIM905


def final(timed, channel=0):
    """From each word's text, start and end."""
    words = [
        Word(word=text, start=start, end=end, confidence=1, channel=channel) for text, start, end in timed
    ]
    shared = {"confidence": 1, "language": "en", "channel": channel}
    segments = [
        Segment(
            text=" ".join(w.word for w in words[a:b]), start=words[a].start, end=words[b - 1].end, **shared
        )
        for a, b in split_segments(words)
    ]
    span = {"start": words[0].start, "end": words[-1].end + 0.3}
    return Final(text="text", segments=tuple(segments), words=tuple(words), stats=Stats(), **span, **shared)


def said(text, start, end, channel=0):
    step = (end - start) / len(words := text.split())
    return final([(w, start + n * step, start + (n + 1) * step) for n, w in enumerate(words)], channel)


def talk(seed, channel=0, pauses=(0.3, 0.4, 0.7, 1.4, 3)):
    """Some minutes of brisk speech, with one-word answers, hesitations and words that take no time."""
    rng, time, finals = random.Random(seed), 1.0, []
    for _ in range(25):
        timed = []
        for _ in range(rng.choice([1, 1, 2, 8, 30, 60])):
            text = rng.choice(VOCABULARY) + rng.choice(["", "", "", "", "", "", ",", "."])
            end = round(time + len(text) * rng.choice([0, 0.05, 0.07, 0.1]), 3)
            timed.append((text, time, end))
            time = round(end + rng.choice([0] * 12 + [0.1, 0.5]), 3)
        finals.append(final(timed, channel))
        time = round(time + rng.choice(pauses), 3)
    return finals


def build(finals, until=1e4, **settings):
    builder = CueBuilder(**settings)
    return [cue for each in finals for cue in builder.add(each)] + builder.flush(until)


def times(*finals, **settings):
    return [(cue.start, cue.end) for cue in build(finals, **settings)]


def check(cues, finals, options=SubtitleOptions(), tagged=False):
    """Assert what always holds, and return how late each cue starts after its first word."""
    spoken = {
        c: iter([w for f in finals if f.channel == c for w in f.words]) for c in {f.channel for f in finals}
    }
    delays = []
    for cue in cues:
        assert 0 < cue.end - cue.start <= 7000
        assert sum(map(len, cue.lines.values())) <= options.max_line_count
        starts = []
        for channel, lines in cue.lines.items():
            for line in [channel_tag(channel) * tagged + lines[0], *lines[1:]]:
                assert len(line) <= options.max_line_width or " " not in line
            for text in " ".join(lines).split():
                word = next(spoken[channel])
                assert word.word == text
                starts.append(word.start)
        delays.append(cue.start / 1000 - min(starts))
    assert not [word for words in spoken.values() for word in words]
    assert all(before.end <= after.start for before, after in pairwise(cues))
    return delays


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_cues_keep_every_word_and_every_limit(seed, live):
    finals = talk(seed, pauses=(0.6, 0.7, 3)) if live else talk(seed)
    cues = build(finals, live=live)
    assert max(map(abs, check(cues, finals))) < 0.5
    assert min(cue.end - cue.start for cue in cues) >= 830
    assert not [line for cue in cues if len(cue.lines[0]) > 1 for line in cue.lines[0] if " " not in line]


@pytest.mark.parametrize(("width", "count"), [(10, 1), (20, 1), (32, 3), (200, 10)])
def test_cues_of_any_size_stay_with_the_speech(width, count):
    finals, options = talk(0), SubtitleOptions(max_line_width=width, max_line_count=count)
    assert max(map(abs, check(build(finals, options=options), finals, options))) < 0.85


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("channels", "count"), [(2, 2), (2, 1), (3, 2)])
def test_channels_that_talk_over_each_other_never_overlap(channels, count, live):
    finals = sorted((f for c in range(channels) for f in talk(c, c)), key=lambda f: f.end)
    options = SubtitleOptions(max_line_count=count)
    cues = build(finals, options=options, channels=channels, live=live)
    assert max(map(abs, check(cues, finals, options, tagged=True))) < 1
    assert channels > count or sum(cue.end - cue.start < 830 for cue in cues) <= 0.02 * len(cues)


def test_a_stream_gives_the_cues_of_the_whole_transcript_and_holds_few_back():
    finals, builder, cues = talk(1, pauses=[0.3]), CueBuilder(), []
    for each in finals:
        cues += builder.add(each)
        assert sum(len(line.split()) for cue in builder.preview() for line in cue.lines[0]) <= 96
    cues += builder.flush(1e4)
    whole = Transcript.from_events([*finals, Done(duration=1e4, stats=Stats())])
    assert format_subtitles(whole, "srt") == "".join(map(SubtitleWriter("srt").cue, cues))


def test_a_cue_is_held_into_the_silence():
    assert times(said("Yes.", 1, 1.1)) == [(1000, 1834)]
    assert times(said("Slowly now.", 1, 3)) == [(1000, 3500)]
    assert times(said("This was all said in a great hurry", 1, 2)) == [(1000, 3000)]
    assert times(said("Slowly now.", 1, 3), said("And then again.", 3.8, 6)) == [(1000, 3800), (3800, 6500)]
    assert times(said("Ahhh", 1, 20)) == [(1000, 8000)]


def test_a_hurried_cue_gains_time_at_both_ends_but_no_start_moves_far():
    hurried = said(
        "This was all said in a very great hurry, and it fills both of its lines to the end.", 3, 6
    )
    slow = said("Slowly, and with all the time in the world.", 6, 11)
    assert [start for start, _ in times(hurried, slow)] == [2850, 6150]


def test_short_answers_share_a_cue():
    (cue,) = build([said("Okay.", 1, 1.2), said("Right.", 1.5, 1.7)])
    assert cue.lines == {0: ["Okay. Right."]}


@pytest.mark.parametrize(("answer", "order"), [(1.1, [0, 1]), (1.3, [1, 0])])
def test_channels_in_a_cue_are_in_turn_unless_they_talk_at_once(answer, order):
    (cue,) = build([said("Ready?", 1, 1.2, 1), said("Yes.", answer, 1.5, 0)], channels=2)
    assert list(cue.lines) == order


def test_cues_stay_within_the_recording():
    assert times(said("Bye.", 9.6, 9.7), until=10) == [(9166, 10_000)]
    assert times(said("Bye.", 9.6, 9.7), live=True, duration=10) == [(9166, 10_000)]
    assert times(said("Hello there, how are you?", 5, 5.7), start=5, until=6) == [(5000, 6000)]


def test_a_live_cue_does_not_wait_for_the_next_utterance():
    assert [(cue.start, cue.end) for cue in CueBuilder(live=True).add(said("Hello there.", 1, 2))] == [
        (1000, 2500)
    ]


def test_times_come_from_words_or_else_from_the_segment():
    spoken = final(
        [("One", 0, 0.5), ("moment,", 0.5, 1), ("please", 1.9, 5), ("and", 5, 6), ("thanks", 6, 6.5)]
    )
    options = SubtitleOptions(max_line_width=17, max_line_count=1)
    assert times(spoken, options=options)[1][0] == 1900
    assert times(replace(spoken, words=()), options=options)[1][0] == 2600

"""Conversations about pictures, on a tiny model."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from PIL import Image

from foretell import (
    DescribeOptions,
    Describer,
    InputError,
    Message,
    ModelOptions,
    OptionError,
    RawFrame,
    UnavailableError,
)
from foretell.vlm import answerer, conversation
from foretell.vlm.caches import PrefixCache
from foretell.vlm.images import EncoderCache
from tests.documents import page
from tests.pictures import heic, tiff
from tests.tiny_vlm import picture

SHORT = DescribeOptions(max_tokens=24)


def forget(describer, rows=answerer.CACHED_ROWS, tiles=answerer.CACHED_TILES):
    inner = describer._answerer
    inner.prefix_cache, inner.encoder_cache = (
        PrefixCache(inner.model.decoder.pool, rows),
        EncoderCache(inner.model.family, tiles),
    )


def test_every_form_of_a_picture_gets_the_same_answer_and_another_picture_does_not(describer, tmp_path):
    pixels, file = picture(0), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    (path := tmp_path / "a.png").write_bytes(file.getvalue())
    raw = RawFrame(pixels.tobytes(), 120, 90), RawFrame(pixels[..., ::-1].tobytes(), 120, 90, "bgr")
    forms = (pixels, Image.fromarray(pixels), file.getvalue(), path, str(path), [path], *raw)
    assert len({describer.describe(form, options=SHORT).text for form in forms}) == 1
    others = (picture(1), RawFrame(pixels.tobytes(), 120, 90, "bgr"), RawFrame(pixels.tobytes(), 90, 120))
    assert len({describer.describe(form, options=SHORT).text for form in (pixels, *others)}) == 4


def test_a_tiff_is_its_pages_in_order_and_a_heic_its_pixels(describer):
    pages = [Image.fromarray(picture(seed)) for seed in range(3)]
    expected = describer.describe(pages, options=SHORT)
    first, again = (describer.describe(tiff(*pages), options=SHORT) for _ in range(2))
    assert (first.text, first.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert (again.text, again.encoded_tiles) == (expected.text, 0)
    assert describer.describe([heic(pages[0]), tiff(*pages[1:])], options=SHORT).text == expected.text


def test_deltas_add_up_to_the_answer(describer):
    *deltas, answer = describer.chat([Message("user", "No picture here.")], replace(SHORT, draft="none"))
    assert len(deltas) > 10
    assert "".join(delta.text for delta in deltas) == answer.text
    assert (answer.finish, answer.stats.tokens, answer.stats.passes, answer.stats.lossy) == (
        "length",
        24,
        24,
        (),
    )
    assert 0 < answer.stats.decode_seconds < answer.stats.seconds


def test_a_stop_string_ends_the_answer_before_it(describer):
    whole = describer.describe(picture(0), options=SHORT).text
    stopped = describer.describe(picture(0), options=replace(SHORT, stop=("!", whole[9:13])))
    assert (stopped.text, stopped.finish) == (whole[: whole.index(whole[9:13])].rstrip(), "stop")


def test_a_seed_repeats_its_sample_whatever_is_drafted(describer):
    options = replace(SHORT, temperature=1.0, top_k=20, top_p=0.95)
    texts = [
        describer.describe(picture(0), options=replace(options, seed=seed, draft=draft)).text
        for seed, draft in ((1, "none"), (1, "auto"), (2, "auto"))
    ]
    assert texts[0] == texts[1] != texts[2]


def test_caches_save_work_and_change_no_answer(describer):
    first = Message("user", (picture(0), picture(1), "Which is nicer?"))
    conversations = [
        ([first], {}),
        ([first, Message("assistant", "The first."), Message("user", (picture(2), "And this?"))], {}),
        ([Message("user", (picture(0), picture(2), "Which is nicer?"))], {}),
        ([first], {"keep_visual": 0.5}),
        ([first], {"tiles": 5}),
        ([first], {}),
    ]
    warm = [list(describer.chat(turns, replace(SHORT, **changes)))[-1] for turns, changes in conversations]
    assert [answer.encoded_tiles for answer in warm] == [2, 1, 0, 0, 10, 0]
    assert [answer.cached_tokens > 16 for answer in warm] == [False, True, True, False, False, True]
    for (turns, changes), answer in zip(conversations, warm, strict=True):
        forget(describer)
        assert list(describer.chat(turns, replace(SHORT, **changes)))[-1].text == answer.text


def test_the_cache_does_not_show_how_much_of_a_message_was_guessed(describer):
    secret = "My long-winded password is swordfish."
    *_, first = describer.chat([Message("user", secret)], SHORT)
    guesses = [list(describer.chat([Message("user", secret[:n] + "?")], SHORT))[-1] for n in (20, 30, 36)]
    assert [answer.cached_tokens for answer in (first, *guesses)] == [0] * 4


@pytest.mark.parametrize("parts", [(picture(0), "What?"), ("A long message with no picture in it.",)])
def test_only_calls_with_one_salt_share_the_caches(describer, parts):
    answers = [list(describer.chat([Message("user", parts)], SHORT, cache_salt=s))[-1] for s in "abab"]
    assert [answer.cached_tokens > 0 for answer in answers] == [False, False, True, True]
    assert [answer.encoded_tiles for answer in answers] == [len(parts) - 1] * 2 + [0, 0]
    assert len({answer.text for answer in answers}) == 1


def test_the_caches_keep_to_their_bounds(describer):
    forget(describer, rows=200, tiles=3)
    for seed in range(6):
        describer.describe(picture(seed), options=SHORT, cache_salt=str(seed))
        assert 0 < describer._answerer.prefix_cache.prefixes.currsize <= 200
    newest, oldest = (describer.describe(picture(n), options=SHORT, cache_salt=str(n)) for n in (5, 0))
    assert (newest.encoded_tiles, oldest.encoded_tiles, oldest.cached_tokens) == (0, 1, 0)


def test_answers_at_once_are_those_alone_and_encode_a_shared_picture_once(describer):
    def ask(number):
        return describer.describe(picture(number % 2), f"Question {number}?", SHORT)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert sum(answer.encoded_tiles for answer in together) == 2
    forget(describer)
    assert [ask(number).text for number in range(8)] == [answer.text for answer in together]


def test_keep_visual_shortens_the_prompt_and_is_named(describer):
    whole, quarter = (
        describer.describe(picture(0), options=replace(SHORT, tiles=64, keep_visual=k, merge_blank=False))
        for k in (1, 0.25)
    )
    assert whole.prompt_tokens - quarter.prompt_tokens == whole.encoded_tiles * 12 > 12
    assert (whole.stats.lossy, quarter.stats.lossy) == ((), ("keep_visual",))
    assert describer.describe(picture(0), options=SHORT).stats.lossy == ("tiles",)


def test_a_page_gets_tiles_by_default_and_empty_ones_are_skipped(describer):
    sheet = page((600, 600), 16)
    sheet.paste("white", (0, 130, 600, 470))
    skipped, full = (
        describer.describe(sheet, options=replace(SHORT, merge_blank=merge), cache_salt=str(merge))
        for merge in (True, False)
    )
    assert (set(skipped.stats.lossy), full.stats.lossy) == ({"tiles", "merge_blank"}, ("tiles",))
    assert 1 < skipped.encoded_tiles < full.encoded_tiles < 13  # The empty ones are alike, and run once.
    assert skipped.prompt_tokens <= full.prompt_tokens - 3 * 16


def test_the_newest_pages_come_first_in_a_conversation_s_budget(describer, monkeypatch):
    monkeypatch.setattr(conversation, "CONVERSATION_TILES", 16)
    pages = [page((300, 300), 14, seed=seed) for seed in range(8)]

    def tiles(*messages):
        turns = conversation.load_turns(
            describer._answerer, [Message("user", m) for m in messages], SHORT, ""
        )
        return [len(part.tiles) for _, parts in turns for part in parts if not isinstance(part, str)]

    assert tiles(*([each] for each in pages[:3])) == [1, 9, 9]
    assert tiles(pages[:4]) == tiles([tiff(*pages[:4])]) == [5] * 4
    assert tiles([picture(0), pages[0]]) == [1, 9]
    assert tiles([pages[0], "a" * 900]) == [1]


def test_an_answer_ends_with_the_context(describer):
    answer = describer.describe(picture(0), "a" * 960, DescribeOptions(max_tokens=500))
    assert (answer.finish, answer.prompt_tokens + answer.stats.tokens) == ("length", 1024)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "must end with a message from the user"),
        ([Message("assistant", "Hi")], "must end with a message from the user"),
        (["Hi"], "sequence of Message"),
        (Message("user", "Hi"), "sequence of Message"),
        ([Message("user", "a" * 1100)], "1,119 tokens, and the model's context is 1,024"),
        ([Message("user", "a" * 20_000)], "20,000 characters"),
        ([Message("user", (picture(0),) * 129)], "over 128 tiles"),
        ([Message("user", (picture(0), b"GIF89a"))], "picture 2: .*corrupt"),
        ([Message("user", (picture(0), 5))], "picture 2: .*not int"),
    ],
)
def test_a_bad_conversation_is_refused_before_any_work(describer, monkeypatch, messages, message):
    monkeypatch.setattr(describer._engine, "submit", pytest.fail)
    with pytest.raises(InputError, match=message):
        describer.chat(messages)


def test_a_missing_file_and_a_url_are_refused_by_name(describer, tmp_path):
    with pytest.raises(InputError, match=r"gone\.jpg"):
        describer.describe(str(tmp_path / "gone.jpg"))
    with pytest.raises(InputError, match="URLs are not fetched"):
        describer.describe("https://pictures.invalid/a.jpg")


@pytest.mark.parametrize(
    "changes",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"tiles": 0},
        {"keep_visual": 0},
        {"keep_visual": float("nan")},
        {"temperature": -1},
        {"top_p": 1.5},
        {"stop": "."},
        {"stop": ("",)},
        {"stop": None},
        {"keep_visual": "0.5"},
        {"draft": "hybrid"},
        {"draft_visual": "all"},
        {"min_change": 2},
    ],
)
def test_a_bad_option_is_named(changes):
    with pytest.raises(OptionError, match=next(iter(changes))):
        DescribeOptions(**changes)


def test_without_a_trained_drafter_it_says_so(describer):
    assert describer.info.drafter.startswith("model-free")
    with pytest.raises(OptionError, match="foretell train eagle"):
        describer.describe(picture(0), options=DescribeOptions(draft="eagle"))
    with pytest.raises(OptionError, match="draft_visual needs"):
        describer.describe(picture(0), options=DescribeOptions(draft_visual="pool"))
    with pytest.raises(OptionError, match="language_model applies only to asr"):
        Describer(ModelOptions(language_model="any"))


def test_closing_a_stream_stops_its_work(describer, passes):
    with describer.chat([Message("user", "Go on.")], DescribeOptions(max_tokens=900, draft="none")) as events:
        passes.release(5)
        next(events)
    passes.release(100)  # too few for both answers
    assert describer.describe(picture(0), options=SHORT).stats.tokens == SHORT.max_tokens
    assert describer._answerer.model.decoder.pool.used == 0


def test_a_closed_describer_refuses(describer):
    describer.close()
    with pytest.raises(UnavailableError):
        describer.describe(picture(0))

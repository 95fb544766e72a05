from hypothesis import given
from hypothesis import strategies as st

from foretell import Final, Flushed, Partial, Segment, Stats
from foretell.services.adapters.openai.realtime_items import EmptyCommitError, Items


def final(text, time):
    span = {"start": time - 1, "end": time, "confidence": 1, "language": "en"}
    return Final(text=text, segments=(Segment(text=text, **span),), words=(), stats=Stats(), **span)


@given(st.booleans(), st.lists(st.sampled_from(["speak", "commit", "clear", "catch up"]), max_size=25))
def test_items_come_in_turn_and_hold_each_word_once(detecting, steps):
    items, waiting, out, kept, pending = Items(), [], [], [], []
    items.detecting = detecting
    for number, step in enumerate([*steps, "commit", "catch up"]):
        if step == "speak":
            items.position += 1
            word, time = f"w{number}", items.position
            waiting += [
                Partial(settled=word, tentative=" x", start=time - 1, end=time),
                final(f"{word} .", time),
            ]
            pending += [word, "."]
        elif step == "catch up":
            out += [message for event in waiting for message in items.take(event)]
            waiting = []
            if detecting:
                kept, pending = kept + pending, []
        else:
            try:
                out += getattr(items, step)()
            except EmptyCommitError:
                assert not pending
                continue
            waiting += [Flushed(time=items.position)] * bool(items.position)
            kept, pending = kept + pending * (step == "commit"), []

    committed, completed = (
        [m for m in out if m["type"].endswith(kind)] for kind in ("committed", "completed")
    )
    names = [message["item_id"] for message in committed]
    assert [message["item_id"] for message in completed] == names
    assert [message["previous_item_id"] for message in committed] == [None, *names][:-1]
    assert " ".join(message["transcript"] for message in completed).split() == kept
    text = ""
    for message in (m for m in out if "content_index" in m and m["item_id"] in names):
        text += message.get("delta", "")
        if "transcript" in message:
            assert text == message["transcript"]
            text = ""

"""What the tests of each service's messages share."""

from hypothesis import strategies as st

from foretell import Stats

text, number, count = st.text(max_size=8), st.floats(0, 1e9), st.integers(0, 2**31)


def several(strategy):
    return st.lists(strategy, max_size=3).map(tuple)


stats = st.builds(
    Stats, tokens=count, passes=count, decode_seconds=number, seconds=number, lossy=several(text)
)


def sent(message):
    return type(message).FromString(message.SerializeToString())

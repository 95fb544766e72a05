import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import OptionError, OverloadedError
from foretell.kernels import select_backend
from foretell.models.cache import KVPool


def make_pool(rows):
    return KVPool(select_backend("cpu", "fp32", 1), layers=1, kv_heads=1, head_dim=2, rows=rows)


@given(st.lists(st.integers(-8, 20), max_size=60))
def test_reservations_never_overlap_and_any_gap_is_found(steps):
    """A positive step reserves that many rows, and any other releases a cache."""
    pool, held, rows = make_pool(50), [], ["."] * 50
    for step in steps:
        if step <= 0 and held:
            cache = held.pop(-step % len(held))
            pool.release(cache)
            rows[cache.start : cache.start + cache.capacity] = "." * cache.capacity
        elif step > 0 and (gap := "".join(rows).find("." * step)) >= 0:
            held.append(pool.reserve(step))
            assert (held[-1].start, held[-1].capacity, held[-1].length) == (gap, step, 0)
            rows[gap : gap + step] = "x" * step
        elif step > 0:
            with pytest.raises(OverloadedError, match=f"KV memory is full: {pool.used} of 50"):
                pool.reserve(step)
        assert pool.used == rows.count("x")


def test_a_request_that_can_never_fit_is_not_called_an_overload():
    with pytest.raises(OptionError, match="needs 11 rows"):
        make_pool(10).reserve(11)
    with pytest.raises(ValueError, match="0 rows"):
        make_pool(10).reserve(0)


def test_releasing_twice_does_not_free_the_next_holder_s_rows():
    pool = make_pool(10)
    first = pool.reserve(10)
    pool.release(first)
    pool.reserve(10)
    with pytest.raises(ValueError):
        pool.release(first)
    assert pool.used == 10

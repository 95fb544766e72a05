import pytest
import torch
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


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-100, 700)), max_size=40))
def test_rows_survive_growing_moving_and_preemption(steps):
    """A step lengthens one of six sequences, or ends it. Each row holds its sequence and its position."""
    pool, caches, needs = make_pool(2000), {}, {}
    rows = pool.tensor[0, 0, 0]
    for name, more in steps:
        if name not in caches:
            caches[name] = pool.reserve(2000, on_demand=True)
        needs[caches[name]] = min(needs.get(caches[name], 0) + max(more, 1), 2000)
        if more < 0:
            pool.release(caches[name])
            del needs[caches.pop(name)]
        waiting = pool.allocate(needs)
        assert not needs or len(waiting) < len(needs)
        held = [row for cache in needs for row in range(cache.start, cache.start + cache.capacity)]
        assert len(set(held)) == len(held) == pool.used and max(held, default=0) < 2000
        for number, cache in caches.items():
            wanted = torch.tensor([[number, row] for row in range(needs[cache])], dtype=rows.dtype)
            assert torch.equal(rows[cache.start : cache.start + cache.length], wanted[: cache.length])
            if cache not in waiting:
                assert needs[cache] <= cache.capacity <= needs[cache] * 9 // 8 + 64
                rows[cache.start : cache.start + needs[cache]], cache.length = wanted, needs[cache]


def test_a_full_pool_takes_only_the_missing_rows_and_from_the_newest_long_sequence():
    pool = make_pool(3200)
    old, new, short, late = (pool.reserve(1600, on_demand=True) for _ in range(4))
    assert not pool.allocate({old: 1600, new: 1600})
    old.length = new.length = 1600
    assert pool.allocate({old: 1600, new: 1600, short: 36, late: 500}) == {new, late}
    assert (old.length, new.length, short.capacity, late.capacity) == (1600, 1500, 100, 0)

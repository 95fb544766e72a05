"""The engine's order of work, its memory queue and its failures. The clock is the test's own."""

import itertools
import math
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from foretell.api.errors import OptionError, OverloadedError, UnavailableError
from foretell.decoding import engine as engine_module
from foretell.decoding import scheduler
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.encoding import encode
from foretell.decoding.engine import Engine
from foretell.decoding.generation import Generation, Prefill
from foretell.decoding.jobs import AwaitJobs, Decode, Meter, Prioritize, complete, when_free
from foretell.decoding.loop import PREFILL_TOKENS, DecodeLoop
from foretell.pipelines import pacer as pacer_module
from tests.decoding.helpers import FREE, StopWhen, decode, random_prompt, tiny_model

WAIT = 60


@pytest.fixture
def clock(monkeypatch):
    """Work moves it on by adding to `now`. As on a real clock, a later reading is a little larger."""
    clock, readings = SimpleNamespace(now=0.0), itertools.count()
    clock.monotonic = lambda: clock.now + next(readings) * 1e-9
    clock.perf_counter = lambda: clock.now
    for module in (engine_module, scheduler, pacer_module):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def engine(clock):
    engine = Engine()
    yield engine
    engine.close()


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path, rows=1000)


@pytest.fixture
def loop(model, clock):
    class Recording(DecodeLoop):
        def step(self, requests):
            clock.now += 1
            self.batches.append([len(getattr(r, "prompt", r.tokens)) for r in requests])
            super().step(requests)

    loop = Recording(model, FREE)
    loop.batches = []
    return loop


@contextmanager
def together(engine):
    """Hold the engine, so that it meets all the jobs submitted here at once."""
    held, release = threading.Event(), threading.Event()

    def hold():
        held.set()
        release.wait(WAIT)
        yield from ()

    engine.submit(hold())
    held.wait(WAIT)
    try:
        yield
    finally:
        release.set()


def slices(clock, log, name, count):
    for _ in range(count):
        clock.now += 1
        log.append(name)
        yield


def write(loop, prompt, max_tokens, **options):
    state = yield from when_free(loop.target.pool, lambda: loop.target.reserve(len(prompt) + max_tokens + 8))
    try:
        generation = Generation(state=state, prompt=prompt, max_tokens=max_tokens, **options)
        yield Decode(loop, generation)
        return generation.output
    finally:
        loop.target.release(state)


def occupy(model, rows, work):
    state = yield from when_free(model.pool, lambda: model.reserve(rows))
    try:
        yield from work
    finally:
        model.release(state)


def results(futures):
    return [future.result(WAIT) for future in futures]


def test_urgent_work_overtakes_patient_work_without_starving_it(engine, clock):
    log = []
    with together(engine):
        patient = engine.submit(slices(clock, log, "p", 2), slack=3.5)
        urgent = engine.submit(slices(clock, log, "u", 12))
    results([patient, urgent])
    assert "".join(log) == "uuuupuuuupuuuu"


def test_jobs_take_turns_until_one_is_overdue_and_the_job_that_it_awaits_is_overdue_too(engine, clock):
    log = []

    def follower():
        yield Prioritize(0.0, 3.5)
        yield AwaitJobs([leader])

    with together(engine):
        leader = engine.submit(slices(clock, log, "l", 6), slack=100)
        futures = [engine.submit(follower()), engine.submit(slices(clock, log, "o", 6))]
    results(futures)
    assert "".join(log) == "oololllllooo"


def test_the_earliest_deadline_runs_first(engine, clock):
    log = []
    with together(engine):
        futures = [engine.submit(slices(clock, log, d, 2), deadline=d) for d in (30, 10, 20)]
    results(futures)
    assert log == [10, 10, 20, 20, 30, 30]


def test_a_missed_deadline_stops_decoding_and_the_job_may_keep_what_it_has(engine, loop, model):
    def confirmed():
        generation = Generation(state=model.reserve(60), prompt=[1], max_tokens=50)
        with pytest.raises(TimeoutError):
            yield Decode(loop, generation)
        model.release(generation.state)
        return generation.output

    expected = decode(model, [1], 5)[0].output
    assert engine.submit(confirmed(), deadline=5).result(WAIT) == expected
    assert isinstance(engine.submit(write(loop, [2], 50), deadline=8).exception(WAIT), TimeoutError)
    assert model.pool.used == 0


def test_streams_join_and_leave_between_passes(engine, loop, model, clock):
    def late():
        yield from slices(clock, [], "encoder", 3)
        return (yield from write(loop, [3, 4], 2))

    expected = [decode(model, prompt, count)[0].output for prompt, count in (([1], 12), ([3, 4], 2))]
    meters = Meter(), Meter()
    with together(engine):
        futures = [engine.submit(write(loop, [1], 12), meters[0]), engine.submit(late(), meters[1])]
    assert results(futures) == expected
    widths = "".join(str(len(batch)) for batch in loop.batches)
    assert widths.strip("1") == "22" and widths[0] == widths[-1] == "1"
    assert [(m.tokens, m.passes, m.decode_seconds, m.seconds) for m in meters] == [
        (12, 12, 11, 11),
        (2, 2, 1, 4),
    ]


def test_a_patient_long_prompt_slows_few_urgent_passes(engine, loop):
    length = 3 * PREFILL_TOKENS

    def patient():
        engine.submit(write(loop, [1], 40))
        return (yield from write(loop, random_prompt(0, length), 1))

    engine.submit(patient(), slack=5).result(WAIT)
    slowed = [index for index, batch in enumerate(loop.batches) if length in batch]
    assert len(slowed) == 3 and slowed[2] - slowed[1] >= 5
    assert all(1 in loop.batches[index] for index in slowed)


def test_a_prefill_shares_passes_with_decoding_and_is_not_counted_as_decoding(engine, loop, model):
    prompt, meter = random_prompt(0, 2 * PREFILL_TOKENS + 3), Meter()

    def prefill_then_decode():
        state = model.reserve(len(prompt) + 8)
        prefill = Prefill(state, prompt[:-1], num_queries=4)
        yield Decode(loop, prefill)
        generation = Generation(state=state, prompt=prompt, max_tokens=4)
        yield Decode(loop, generation)
        return generation.output, [len(queries) for queries in prefill.queries]

    expected = [decode(model, [1], 20)[0].output, (decode(model, prompt, 4)[0].output, [2, 2])]
    with together(engine):
        futures = [engine.submit(write(loop, [1], 20)), engine.submit(prefill_then_decode(), meter)]
    assert results(futures) == expected
    assert [len(batch) for batch in loop.batches if len(prompt) - 1 in batch][1:] == [2, 2]
    assert (meter.tokens, meter.passes, meter.decode_seconds) == (4, 4, 2)


def test_many_prompts_at_once_do_not_make_one_long_pass(engine, loop):
    with together(engine):
        futures = [engine.submit(write(loop, random_prompt(seed, 40), 1)) for seed in range(20)]
    results(futures)
    assert 1 < len(loop.batches[0]) <= PREFILL_TOKENS // 16


class Upper:
    """An encoder of three layers. A letter is a frame, and takes a second in each layer."""

    batch_frames = 6

    def __init__(self, clock, after_layer=lambda: None):
        self.clock, self.after_layer, self.log = clock, after_layer, []

    def encode(self, inputs):
        try:
            for _ in range(3):
                self.clock.now += sum(map(len, inputs))
                self.log.append("+".join(inputs))
                self.after_layer()
                yield
        except GeneratorExit:
            self.log.append("dropped")
            raise
        return [text.encode("ascii").decode().upper() for text in inputs]

    def __call__(self, text):
        return encode(self, text, len(text))


def test_waiting_inputs_share_an_encoder_s_batch_within_its_frames(engine, clock):
    upper, other, texts = Upper(clock), Upper(clock), ["a", "bbb", "ccc", "dd", "toolong"]
    meters = [Meter() for _ in texts]
    with together(engine):
        futures = [engine.submit(upper(text), meter) for text, meter in zip(texts, meters, strict=True)]
        futures.append(engine.submit(other("e")))
    assert results(futures) == ["A", "BBB", "CCC", "DD", "TOOLONG", "E"]
    assert set(upper.log) == {"a+bbb+dd", "ccc", "toolong"} and len(upper.log) == 9
    assert [meter.seconds for meter in meters] == [3 * len(text) for text in texts]
    assert complete(upper("alone")) == "ALONE"


def test_an_urgent_input_overtakes_a_batch_after_one_layer_and_carries_no_patient_one(engine, clock):
    futures = []

    def arrive():
        if len(upper.log) == 1:
            futures.extend([engine.submit(upper("p"), slack=50), engine.submit(upper("u"))])

    upper = Upper(clock, arrive)
    with together(engine):
        first = [engine.submit(upper(text), slack=50) for text in "ab"]
    assert results(first) + results(futures) == ["A", "B", "P", "U"]
    assert upper.log[:4] == ["a+b", "u", "u", "u"]


@pytest.mark.parametrize(
    ("background", "slack", "batch"), [(True, 50, "a+b"), (True, 2, "a"), (False, 50, "a")]
)
def test_a_background_input_waits_for_others_until_it_is_due(engine, clock, background, slack, batch):
    def late():
        yield from slices(clock, [], "other work", 5)
        return (yield from upper("b"))

    upper = Upper(clock)
    with together(engine):
        futures = [engine.submit(job, slack=slack, background=background) for job in (upper("a"), late())]
    assert results(futures) == ["A", "B"] and upper.log[0] == batch


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_batch_goes_on_until_its_last_job_is_cancelled(engine, clock, cancelled):
    upper = Upper(clock, lambda: [future.cancel() for future in futures[:cancelled]])
    with together(engine):
        futures = [engine.submit(upper(text)) for text in "ab"]
        last = engine.submit(slices(clock, [], "later", 9))
    last.result(WAIT)
    assert results(futures[cancelled:]) == ["A", "B"][cancelled:]
    assert upper.log == (["a+b"] * 3 if cancelled == 1 else ["a+b", "dropped"])


def test_one_input_s_fault_spares_its_batch(engine, clock):
    upper = Upper(clock)
    with together(engine):
        before, faulty, after = [engine.submit(upper(text)) for text in "aéb"]
    assert isinstance(faulty.exception(WAIT), UnicodeError)
    assert results([before, after]) == ["A", "B"] and upper.log[0] == "a+é+b"


def pace(engine, pacer, job, due):
    meter = Meter()
    return engine.submit(pacer.run(job, meter, due), meter, slack=-math.inf)


@pytest.mark.parametrize("offset", [-100, 100], ids=["overdue", "early"])
def test_partials_run_in_rounds_that_share_a_batch_and_the_earliest_due_go_first(engine, clock, offset):
    upper, pacer = Upper(clock), pacer_module.Pacer(2)
    with together(engine):
        futures = [pace(engine, pacer, upper(text), offset + "abcde".index(text)) for text in "daceb"]
    assert results(futures) == [*"DACEB"]
    assert [set(batch) - {"+"} for batch in upper.log[::3]] == [{"a", "b"}, {"c", "d"}, {"e"}]


def test_a_round_waits_for_finals_until_it_is_due_and_late_rounds_leave_them_half(engine, clock, monkeypatch):
    log, pacer = [], pacer_module.Pacer(1)
    monkeypatch.setattr(pacer_module, "_SLACK", 100)
    with together(engine):
        futures = [pace(engine, pacer, slices(clock, log, name, 3), 4.5) for name in "abc"]
        futures.append(engine.submit(slices(clock, log, "F", 14)))
    results(futures)
    assert "".join(log) == "FFFFFaaaFFFbbbFFFcccFFF"


def test_a_partial_that_fails_or_is_cancelled_gives_up_its_turn(engine, clock):
    upper, pacer = Upper(clock, lambda: [future.cancel() for future in futures[:2]]), pacer_module.Pacer(1)
    with together(engine):
        futures = [pace(engine, pacer, upper(text), due) for due, text in enumerate("abéd")]
    assert futures[3].result(WAIT) == "D" and isinstance(futures[2].exception(), UnicodeError)
    assert upper.log == ["a", "dropped", *"ééé", *"ddd"]


def test_cancelling_frees_memory_for_a_job_that_waits(engine, loop, model):
    def cancel_at_three(output):
        return len(output) == 3 and not running.cancel()

    with together(engine):
        running = engine.submit(write(loop, [1], 900, stop_policy=StopWhen(cancel_at_three)))
        waiting = engine.submit(occupy(model, 900, ()))
    waiting.result(WAIT)
    assert running.cancelled() and len(loop.batches) == 3 and model.pool.used == 0


def test_small_jobs_do_not_starve_a_large_one_of_memory(engine, model, clock):
    log, futures = [], []

    def relay(left):
        """Starts its successor before it lets go, so that the pool would never be empty."""
        if left:
            futures.append(engine.submit(occupy(model, 300, relay(left - 1))))
        yield from slices(clock, log, "small", 5)

    with together(engine):
        futures.append(engine.submit(occupy(model, 300, relay(9))))
        large = engine.submit(occupy(model, 900, slices(clock, log, "large", 1)))
    large.result(WAIT)
    for future in futures:  # it grows meanwhile
        future.result(WAIT)
    assert len(log) == 51 and log.index("large") <= 10


def test_memory_freed_in_the_middle_of_a_job_is_handed_on(engine, model, clock):
    log = []

    def first():
        yield from occupy(model, 900, slices(clock, log, "held", 3))
        yield from slices(clock, log, "free", 3)

    with together(engine):
        futures = [engine.submit(first()), engine.submit(occupy(model, 900, slices(clock, log, "second", 1)))]
    results(futures)
    assert log[:3] == ["held"] * 3 and log[-1] == "free"


def test_a_full_pool_does_not_hold_up_another(engine, model, clock, tmp_path):
    (folder := tmp_path / "other").mkdir()
    other, log = tiny_model(folder, rows=100), []
    with together(engine):
        futures = [
            engine.submit(occupy(model, 900, slices(clock, log, "holder", 5)), slack=0.5),
            engine.submit(occupy(model, 900, slices(clock, log, "refused", 1)), slack=0.5),
            engine.submit(occupy(other, 50, slices(clock, log, "other", 1)), slack=0.5),
        ]
    results(futures)
    assert log.index("other") < 3


def test_a_job_that_waits_for_another_takes_no_turns_meanwhile(engine, clock):
    log = []

    def follower():
        yield AwaitJobs([leader])
        yield from slices(clock, log, "follower", 1)

    with together(engine):
        leader = engine.submit(slices(clock, log, "leader", 3), slack=100)
        last = engine.submit(follower())
    last.result(WAIT)
    assert log == ["leader"] * 3 + ["follower"]


def test_memory_that_will_never_come_is_refused(engine, model, clock):
    with pytest.raises(OptionError, match="1001 rows"):
        engine.submit(occupy(model, 1001, ())).result(WAIT)

    def greedy():
        yield from slices(clock, [], "holding", 2)
        yield from occupy(model, 400, ())

    with together(engine):
        first, second = [engine.submit(occupy(model, 400, greedy())) for _ in range(2)]
    assert first.result(WAIT) is None
    with pytest.raises(OverloadedError, match="KV memory is full"):
        second.result(WAIT)
    assert model.pool.used == 0


class Faulty:
    def __init__(self, method):
        self.method = method

    def propose(self, tokens, limit):
        if self.method == "propose" and len(tokens) > 4:
            raise IndexError("on purpose")
        return Draft([10**6], [ROOT], [0.9]) if self.method == "token" else Draft()

    def observe(self, verdict):
        if self.method == "observe":
            raise IndexError("on purpose")


FAULTS = {
    "propose": {"drafter": Faulty("propose")},
    "observe": {"drafter": Faulty("observe")},
    "token beyond the vocabulary": {"drafter": Faulty("token")},
    "logit rule": {"logit_rule": lambda logits, output, draft: [0, 0][len(output)]},
    "stop policy": {"stop_policy": StopWhen(lambda output: len(output) == 3 and [][0])},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_stream_s_fault_spares_the_others(engine, loop, model, fault):
    expected = [decode(model, [token], 10)[0].output for token in (1, 3)]
    with together(engine):
        jobs = write(loop, [1], 10), write(loop, [2], 10, **FAULTS[fault]), write(loop, [3], 10)
        before, faulty, after = [engine.submit(job) for job in jobs]
    assert isinstance(faulty.exception(WAIT), IndexError)
    assert results([before, after]) == expected
    assert len(loop.batches[0]) == 3 and model.pool.used == 0


def test_a_failing_cleanup_does_not_stop_the_engine(engine, loop, caplog):
    def untidy():
        try:
            future.cancel()
            yield
        finally:
            raise RuntimeError("on purpose")

    with together(engine):
        future = engine.submit(untidy())
    assert len(engine.submit(write(loop, [1], 3)).result(WAIT)) == 3
    assert "on purpose" in caplog.text


def test_closing_fails_what_is_left_and_frees_it(engine, loop, model):
    future = engine.submit(write(loop, [1], 50, stop_policy=StopWhen(lambda output: engine.close())))
    assert isinstance(future.exception(WAIT), UnavailableError)
    assert model.pool.used == 0
    with pytest.raises(UnavailableError):
        engine.submit(write(loop, [1], 1))

"""Draft sizes, from made-up pass costs."""

import pytest

from foretell.decoding.budget import Calibration, DraftBudget
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.drafters.hypothesis import HypothesisDrafter
from foretell.decoding.sizing import PassCost, Proposal, size_drafts
from tests.decoding.helpers import CPU_LIKE, FREE, decode, tiny_model

PROPORTIONAL = PassCost((1, 2), (1e6, 2e6))


def chain(prob, length=30):
    return Draft(list(range(length)), list(range(-1, length - 1)), [prob] * length)


def proposal(draft, calibration=1.0, max_nodes=96, max_depth=96):
    return Proposal(draft, calibration, max_nodes, max_depth)


def sizes(proposals, cost=CPU_LIKE):
    return [len(draft) for draft in size_drafts(proposals, cost, base_nodes=len(proposals))]


def test_cost_is_interpolated_and_extended():
    cost = PassCost((1, 4, 8), (10.0, 13.0, 21.0))
    assert [cost.at(nodes) for nodes in (1, 2, 4, 6, 8, 18)] == [10, 11, 13, 17, 21, 41]


def test_a_slow_moment_does_not_spoil_the_measured_cost(monkeypatch):
    clock, calls = [0.0], []

    def run(nodes):
        calls.append(nodes)
        clock[0] += 10 + nodes + (500 if len(calls) < 9 else 0)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    cost = PassCost.measure(run)
    assert list(cost.seconds) == [10 + nodes for nodes in cost.nodes]


def test_likelier_drafts_are_longer_down_to_none():
    lengths = [sizes([proposal(chain(prob))])[0] for prob in (0.005, 0.3, 0.7, 0.99)]
    assert lengths[0] == 0 < lengths[1] < lengths[2] < lengths[3]
    assert sizes([proposal(chain(0.7), calibration=0.01)]) == [0]


def test_nothing_is_drafted_when_a_node_costs_a_pass():
    assert sizes([proposal(chain(0.95))], PROPORTIONAL) == [0]


def test_a_full_batch_leaves_no_room_for_middling_drafts():
    assert sizes([proposal(chain(0.4))]) > [1]
    assert sizes([proposal(chain(0.4))] * 32) == [0] * 32


def test_nodes_go_to_the_stream_that_will_use_them():
    poor, good = sizes([proposal(chain(0.2)), proposal(chain(0.9))])
    assert poor <= 1 and good >= 8


def test_a_likely_sibling_comes_before_an_unlikely_child():
    draft = Draft([1, 2, 3], [ROOT, 0, ROOT], [0.6, 0.1, 0.3])
    assert size_drafts([proposal(draft, max_nodes=2)], FREE, 1)[0].tokens == [1, 3]


def guess_with_run(prob, run):
    """A guess that the grammar follows with `run` forced tokens. With no `prob`, the run is at the root."""
    draft = Draft.chain([0] * (run + bool(prob)), [prob] * bool(prob) + [1.0] * run)
    draft.forced = set(range(bool(prob), len(draft)))
    return draft


def test_forced_tokens_at_the_root_are_taken_whatever_the_calibration_and_the_batch():
    assert sizes([proposal(guess_with_run(None, 12), calibration=0.1)] * 32) == [12] * 32


def test_a_guess_takes_its_whole_forced_run_if_it_is_likely_enough_for_its_length():
    assert sizes([proposal(guess_with_run(0.9, 10))]) == [11]
    assert sizes([proposal(guess_with_run(0.1, 2))]) == [3]
    assert sizes([proposal(guess_with_run(0.1, 10))]) < [11]


def test_forced_tokens_do_not_hide_a_drafter_s_misses():
    draft, calibration = guess_with_run(None, 8), Calibration()
    draft.add(1, 7, 0.9)
    for _ in range(30):
        calibration.update(draft, range(ROOT, 8), accepted=8)
    assert calibration.scale < 0.3


def test_room_and_depth_are_respected():
    assert sizes([proposal(chain(0.9), max_nodes=5), proposal(chain(0.9), max_depth=3)], FREE) == [5, 3]


def test_calibration_falls_with_misses_and_returns_while_idle():
    calibration = Calibration()
    for _ in range(30):
        calibration.update(chain(0.9), [ROOT], accepted=0)
    assert calibration.scale < 0.3
    for _ in range(200):
        calibration.update(Draft(), [ROOT], accepted=0)
    assert calibration.scale > 0.9


@pytest.mark.parametrize("cost", [0.02, 0.3, 1.0, 3.0])
def test_a_useless_drafter_is_paused_and_tried_again(cost):
    budget, tries = DraftBudget(), []
    for _ in range(1000):
        tries.append(budget.balance > 0)
        budget.charge(chain(0.9) if tries[-1] else Draft(), [0], cost * tries[-1])
    assert sum(tries[:100]) * cost <= 5
    assert sum(tries) * cost <= 15
    assert any(tries[500:])


def test_the_loop_stops_verifying_wrong_drafts_and_keeps_right_ones(tmp_path):
    class Wrong:
        def __init__(self):
            self.sizes = []

        def propose(self, tokens, limit):
            return Draft([(plain.tokens[len(tokens)] + 1) % 96] * 8, list(range(-1, 7)), [0.9] * 8)

        def observe(self, verdict):
            self.sizes.append(len(verdict.draft))

    model, wrong = tiny_model(tmp_path), Wrong()
    plain, _ = decode(model, [1], 128)
    decode(model, [1], 128, CPU_LIKE, drafter=wrong)
    assert wrong.sizes[0] > 0
    assert sum(CPU_LIKE.at(1 + size) for size in wrong.sizes) <= 1.03 * 128 * CPU_LIKE.at(1)
    assert decode(model, [1], 128, CPU_LIKE, drafter=HypothesisDrafter(plain.output, 1))[1] <= 12
    assert decode(model, [1], 128, PROPORTIONAL, drafter=HypothesisDrafter(plain.output, 1))[1] == 128

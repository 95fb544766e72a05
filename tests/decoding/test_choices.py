"""The probabilities of choices, against one plain pass for each token."""

import itertools

import pytest
import torch

from foretell.decoding.choices import ChoiceTree
from foretell.decoding.draft import Draft
from foretell.decoding.jobs import complete
from foretell.decoding.loop import DecodeLoop, verify
from tests.decoding.helpers import FREE, random_prompt, tiny_model

ENDINGS = [90, 91]
PROMPT = random_prompt(0, 6)


def reference(model, answers, answer):
    probability = 1.0
    for place in range(len(answer) + 1):
        state = model.reserve(32)
        hidden = verify(model, [(state, PROMPT + answer[:place], Draft())])[2].hidden
        model.release(state)
        probs = model.logits(hidden)[-1].softmax(0).tolist()
        following = {tuple(other[place : place + 1]) for other in answers if other[:place] == answer[:place]}
        ending = sum(probs[token] for token in ENDINGS if (token,) not in following)
        weights = {step: probs[step[0]] if step else ending for step in following}
        probability *= weights[tuple(answer[place : place + 1])] / sum(weights.values())
    return probability


@pytest.mark.parametrize(
    ("answers", "passes"),
    [
        ([[1]], 1),
        ([[1], [2]], 1),
        ([[1], [1, 2], [1, 2, 3, 4], [1, 2, 3, 5], [1, 90], [6, 7, 8]], 1),
        ([list(tokens) for tokens in itertools.product(range(11), range(10), range(2))], 2),
    ],
    ids=["one", "two", "shared starts", "more than a pass holds"],
)
def test_each_fork_is_normalised_over_its_branches(tmp_path, answers, passes):
    model, tree = tiny_model(tmp_path), ChoiceTree(answers, ENDINGS)
    state = model.reserve(len(PROMPT) + tree.rows_needed)
    probs = complete(tree.score(DecodeLoop(model, FREE), state, PROMPT)).exp()
    assert (float(probs.sum()), len(tree.passes)) == (pytest.approx(1), passes)
    step = len(answers) // 8 + 1
    expected = [reference(model, answers, answer) for answer in answers[::step]]
    torch.testing.assert_close(probs[::step].float(), torch.tensor(expected), rtol=1e-3, atol=0)

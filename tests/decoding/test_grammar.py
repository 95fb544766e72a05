"""Masks along a tree, forced tokens, the ends of values, and the grammars that are refused."""

import json
import re

import jsonschema
import pytest
import torch

from foretell import OptionError
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.drafters.grammar import GrammarDrafter, GrammarGuide
from foretell.decoding.json_schema import close_objects
from foretell.kernels import Sampling
from tests.decoding.grammars import END, SCHEMA, tiny_compiler
from tests.decoding.helpers import decode, random_prompt, tiny_model
from tests.tiny_llama import VOCABULARY


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return tiny_compiler(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("target"))


def one_field(schema):
    return json.dumps({"type": "object", "properties": {"a": schema}, "required": ["a"]})


def follow(compiler, grammar, wish, limit=1000):
    """Greedy text from a model that wants to write `wish`, and failing that a zero, or else a bracket."""
    tokenizer, output = compiler.tokenizer, []
    zero, bracket = tokenizer.tokenize_str("0]")
    while END not in output and len(output) < limit:
        logits = torch.zeros(1, VOCABULARY)
        logits[0, [zero, bracket]] = torch.tensor([5.0, 1.0])
        if wish.startswith(text := tokenizer.decode_str(output)):
            logits[0, [*tokenizer.tokenize_str(wish[len(text) :]), END][0]] = 10
        grammar(logits, output, Draft())
        output.append(int(logits.argmax()))
    grammar.check(output[:-1])
    return tokenizer.decode_str([token for token in output if token != END])


@pytest.mark.parametrize(
    ("kind", "text", "is_valid"),
    [
        ("schema", json.dumps(SCHEMA), lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ("regex", r"(\d{1,3} ){3}end", re.compile(r"(\d{1,3} ){3}end").fullmatch),
        ("grammar", 'start: "cat" ("," /[a-c]/){1,3}', re.compile("cat(,[a-c]){1,3}").fullmatch),
        ("grammar", 'root ::= "dog" | "no" [0-9]', re.compile(r"dog|no\d").fullmatch),
    ],
    ids=["schema", "regex", "lark", "gbnf"],
)
def test_whatever_is_sampled_is_valid(model, compiler, kind, text, is_valid):
    texts = set()
    for seed in range(6):
        options = {
            "logit_rule": compiler.compile(kind, text),
            "sampling": Sampling(5.0, seed, seed % 2 * 20, 1 - seed % 3 / 20),
        }
        output = decode(model, random_prompt(seed, 4), 120, end_tokens=[END], **options)[0].output
        assert output[-1] == END
        texts.add(compiler.tokenizer.decode_str(output[:-1]))
    assert len(texts) > 1
    assert all(map(is_valid, texts))


def test_each_node_is_masked_by_its_own_path(compiler):
    token = {text: compiler.tokenizer.tokenize_str(text)[0] for text in "12xyz"}
    draft = Draft()
    one = draft.add(token["1"], ROOT, 1)
    draft.add(token["2"], ROOT, 1)
    draft.add(token["x"], one, 1)
    logits = torch.zeros(4, VOCABULARY)
    compiler.compile("regex", "1x|2[yz]")(logits, [], draft)
    allowed = [set(row.isfinite().nonzero().flatten().tolist()) for row in logits]
    assert allowed == [{token["1"], token["2"]}, {token["x"]}, {token["y"], token["z"]}, {END}]


def test_a_guide_drops_forbidden_guesses_and_adds_forced_tokens(compiler):
    one, two, x, y, z = compiler.tokenizer.tokenize_str("12xyz")
    guide, draft = GrammarGuide(compiler.compile("regex", "1xy[12]|2z"), 0), Draft()
    guide.start([], draft)
    assert guide.allowed(ROOT, {one: 0.3, two: 0.1, z: 0.5}) == pytest.approx({one: 0.6, two: 0.2})
    last = guide.add_forced(draft.add(one, ROOT, 0.6), 96)
    assert draft.path(last) == [one, x, y]
    assert guide.allowed(last, {two: 0.5, x: 0.5}) == {two: 1}
    assert guide.add_forced(draft.add(two, ROOT, 0.2), 96) is None  # only the end can follow


def test_forced_tokens_take_no_pass_of_their_own(model, compiler):
    grammar, prompt = compiler.compile("regex", "the total is [0-9] dollars", " "), random_prompt(0, 4)
    drafter = GrammarDrafter(grammar, len(prompt))
    generation, passes = decode(model, prompt, 40, end_tokens=[END], logit_rule=grammar, drafter=drafter)
    assert re.fullmatch(r" the total is \d dollars", compiler.tokenizer.decode_str(generation.output[:-1]))
    assert passes <= 2
    assert sum(logprob != 0 for logprob in generation.logprobs) == 1


@pytest.mark.parametrize("max_tokens", [3, 40])
def test_a_forced_ending_takes_no_pass_and_changes_nothing(model, compiler, max_tokens):
    def run(skip):
        grammar = compiler.compile("regex", "[0-9] dollars")
        options = {"logit_rule": grammar, "forced_ending": grammar.ending if skip else None}
        g, passes = decode(model, [1], max_tokens, end_tokens=[END], num_top_logprobs=2, **options)
        return (g.output, g.logprobs, g.top_logprobs, g.ended), passes

    (expected, passes), actual = run(False), run(True)
    assert passes > 1 and actual == (expected, 1)


def test_only_the_nodes_that_the_grammar_forces_are_marked(compiler):
    draft = GrammarDrafter(compiler.compile("regex", "x[12]y[12]"), 1).propose([0], 96)
    texts = {compiler.tokenizer.decode_str([draft.tokens[node]]) for node in draft.forced}
    assert texts == {"x", "y"} and len(draft) > len(draft.forced) == 3


@pytest.mark.parametrize(
    ("kind", "text", "wish", "expected"),
    [
        ("schema", one_field({"type": "string"}), '{"a": "cat", "b": 1}', '{"a": "cat"}'),
        ("schema", one_field({"type": "string"}), '{"a": "cat.", "b": 1}', '{"a": "cat."}'),
        ("schema", one_field({"type": "string"}), '{"a": "cat', '{"a": "cat"}'),
        ("schema", one_field({"type": "integer"}), '{"a": 12, "b": 1}', '{"a": 12}'),
        ("regex", r"\d+", "12.", "12"),
        ("schema", one_field({"type": "array", "items": {"const": "b"}}), '{"a": [ "b"]}', '{"a": ["b"]}'),
    ],
)
def test_a_value_ends_where_the_model_would_end_it_in_another_way(compiler, kind, text, wish, expected):
    assert follow(compiler, compiler.compile(kind, text), wish, 40) == expected


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ('"', "the cat "),
        ("1", "0"),
        ("[", '"cat", '),
        ("[", '{"b": ["a", "c"], "d": "e"}, '),
        ("[", '{"b": "cat", "c": 2}, '),
        ("{", '"b": "cat", '),
    ],
)
def test_a_value_that_loops_is_closed(compiler, start, unit):
    grammar = compiler.compile("schema", one_field({}), end_loops=True)
    text = follow(compiler, grammar, '{"a": ' + start + unit * 300, 300)
    assert grammar.ended_loop
    assert json.loads(text)["a"]


@pytest.mark.parametrize(
    ("start", "item"),
    [('"', "#. a cat "), ("[", '{"b": #, "c": "the cat"}, '), ("[", '{"c": "cat", "b": #}, ')],
)
def test_a_value_that_loops_while_counting_is_closed(compiler, start, item):
    grammar = compiler.compile("schema", one_field({}), end_loops=True)
    wish = '{"a": ' + start + "".join(item.replace("#", str(number)) for number in range(1, 200))
    text = follow(compiler, grammar, wish, 2000)
    assert grammar.ended_loop
    assert len(json.loads(text)["a"]) >= 40


@pytest.mark.parametrize("value", [[0] * 100, [[0, 1, 0]] * 20, ["cat"] * 12, "0, " * 50, [{"b": "cat"}] * 7])
def test_equal_items_are_no_loop(compiler, value):
    grammar, wish = compiler.compile("schema", one_field({}), end_loops=True), json.dumps({"a": value})
    assert (follow(compiler, grammar, wish), grammar.ended_loop) == (wish, False)


@pytest.mark.parametrize(
    ("items", "alone"), [({"type": "string"}, False), ({"type": ["string", "null"]}, True)]
)
def test_a_bracket_takes_the_quote_that_must_follow_it(compiler, items, alone):
    tokenize = compiler.tokenizer.tokenize_str
    state = compiler.compile("schema", one_field({"type": "array", "items": items})).state(tokenize('{"a":'))
    assert [state.allows(*tokenize(text)) for text in (" [", ' ["', " []")] == [alone, True, True]


def test_a_decimal_of_pydantic_2_12_is_a_number(compiler):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    grammar = compiler.compile("schema", one_field({"anyOf": [{"type": "number"}, text]}))
    assert follow(compiler, grammar, '{"a": 1.75}') == '{"a": 1.75}'
    with pytest.raises(OptionError, match="look"):  # Without the string, it could only be null.
        compiler.compile("schema", one_field({"anyOf": [text, {"type": "null"}]}))


def test_only_objects_that_list_all_their_keys_are_closed():
    listed = {"type": "object", "properties": {"a": {"const": {"properties": {"b": {}}}}}}
    assert close_objects(json.loads(json.dumps(listed))) == listed | {"additionalProperties": False}
    for schema in (
        {"type": "object"},
        listed | {"additionalProperties": {"type": "string"}},
        listed | {"required": ["b"]},
        {"allOf": [listed, {"properties": {"b": {}}}]},
        {"$ref": "#/$defs/base", "$defs": {"base": listed}, "required": ["b"]},
    ):
        assert close_objects(json.loads(json.dumps(schema))) == schema


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("schema", '{"type": "str"}', "Invalid type: str"),
        ("schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("schema", '{"type": "integer", "minimum": 3, "maximum": 1}', "minimum"),
        ("schema", '{"items": ' * 600 + "{}" + "}" * 600, "recursion"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(a{9999}){9999}", "too l"),
        ("grammar", "start: missing", "missing"),
        (
            "grammar",
            "start: r0\n" + "".join(f'r{n}: "x" r{n + 1}\n' for n in range(4000)) + 'r4000: "x"',
            "too",
        ),
    ],
    ids=range(8),
)
def test_a_bad_grammar_is_refused_by_name(compiler, kind, text, cause):
    with pytest.raises(OptionError, match=f"the {kind} cannot be used: .*{cause}"):
        compiler.compile(kind, text)


def test_a_reference_to_a_file_is_not_read(compiler, tmp_path):
    (tmp_path / "other.json").write_text('{"type": "boolean"}')
    with pytest.raises(OptionError, match=r"other\.json.*does not fetch"):
        compiler.compile("schema", json.dumps({"$ref": (tmp_path / "other.json").as_uri()}))


def test_a_grammar_that_explodes_later_fails_its_own_generation(compiler):
    with pytest.raises(OptionError, match="the regex cannot be used"):
        follow(compiler, compiler.compile("regex", "[01](a{9999}){9999}"), "1", 10)

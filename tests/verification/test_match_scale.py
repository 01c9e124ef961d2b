"""Recipes and `match` look things up instead of trying every pair, and take any names."""

import random
import sys
from difflib import SequenceMatcher

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import all_bits, cli

import portamento
from portamento.formats.reading import open_checkpoint
from portamento.recipes.index import PatternIndex
from portamento.recipes.pattern import Pattern, escape
from portamento.recipes.recipe import Recipe, load_recipe
from portamento.tensors import Held
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.compress import recipe_of
from portamento.verification.matching.links import Link
from portamento.verification.matching.names import resemblance
from portamento.verification.matching.namesakes import Namesakes
from portamento.verification.matching.sequences import aligned
from testbed import many_tensors


def joined(words, separator="", most=5):
    return st.lists(st.sampled_from(words), min_size=1, max_size=most).map(separator.join)


PATTERNS = joined(["a", "ab", ".", "{n}", "{p*}", "*", "{c:a|b.|}", "{*}", "{{"], most=4)
LAYER_NAMES = st.lists(
    joined(["enc", "dec", "q", "k", "0", "1", "weight", "kernel", "bias"], ".", 4), min_size=1, max_size=12, unique=True
)
ODD_WORDS = [
    *"*{}[]\\.:#'\"|&!%@ \t\n\0\x85\u2028\ufeffé音",
    "{n}",
    "{*}",
    "{p*}",
    ".0.",
    "_1",
    "yes",
    "null",
    "1.10",
    "~",
]


@settings(max_examples=200)
@given(st.lists(PATTERNS, max_size=12), st.lists(joined(list("ab.*{"), most=7), max_size=12))
def test_the_index_misses_no_pattern_that_matches(texts, names):
    patterns = list(map(Pattern, texts))
    index = PatternIndex(pattern.pieces for pattern in patterns)
    for name in names:
        matching = {place for place, pattern in enumerate(patterns) if pattern.match(name) is not None}
        assert matching <= set(index.candidates(name))


@settings(max_examples=200)
@given(*[st.lists(st.integers(0, 2), max_size=40)] * 2)
def test_layers_are_aligned_as_difflib_aligns_them(a, b):
    blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    assert aligned(a, b) == [(i + step, j + step) for i, j, size in blocks for step in range(size)]


@given(LAYER_NAMES, LAYER_NAMES)
def test_equal_tensors_are_paired_as_if_every_pair_of_names_were_scored(sources, targets):
    expected = {}
    pairs = [(source, target) for source in sources for target in targets]
    for source, target in sorted(pairs, key=lambda pair: -resemblance(*pair) - 9 * (pair[0] == pair[1])):
        if source not in expected and target not in expected.values():
            expected[source] = target
    found = match_values(*(dict.fromkeys(names, Held(np.ones(3))) for names in (sources, targets)))
    assert [(*link.sources, *link.targets) for link in found.links] == list(expected.items())
    for source in sources:
        likest = max(targets, key=lambda target: resemblance(source, target))
        assert Namesakes(targets).likest(source, lambda _: True) == likest


def test_hundreds_of_equal_tensors_with_no_numbers_still_find_their_namesakes():
    words, ones = [many_tensors.word(n) for n in range(300)], Held(np.ones(3))
    b = {f"model.{word}.scale": ones for word in random.Random(0).sample(words, len(words))}
    found = match_values({f"net.{word}.weight": ones for word in words}, b)
    assert {(*link.sources, *link.targets) for link in found.links} == {
        (f"net.{word}.weight", f"model.{word}.scale") for word in words
    }


def calls_made_by(work):
    """A measure of time that no other process disturbs."""
    count = 0

    def hear(*_):
        nonlocal count
        count += 1

    sys.setprofile(hear)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("case", [*many_tensors.RULES, *many_tensors.MATCHES])
def test_five_times_the_tensors_take_about_five_times_the_calls(tmp_path, case):
    def work():
        if case in many_tensors.RULES:
            return recipe.apply(a, strict=True)
        found = match_values(a, open_checkpoint(tmp_path / "b.safetensors"))
        assert found.sources == set(a)
        return recipe_of(found.links, {}, "")

    calls = []
    for count in (22, 110):
        many_tensors.make(case, count, tmp_path)
        a = open_checkpoint(tmp_path / "a.safetensors")
        recipe = load_recipe(tmp_path / "recipe.yaml") if case in many_tensors.RULES else None
        calls.append(calls_made_by(work))
    assert calls[1] < 6.5 * calls[0]


@settings(max_examples=80)
@given(st.lists(joined(ODD_WORDS, most=7), min_size=9, max_size=9, unique=True), st.booleans())
@example(["", "*", "*****", "b*", "a*", "{{", "}}", "- ", "\x85 a"], False)
def test_a_recipe_that_was_found_is_read_back_and_works_for_any_names(tmp_path, names, alike):
    names[1] = f"x.{names[0]}" if alike else names[1]
    links = [Link(*map(tuple, pair)) for pair in ((names[:1], names[1:2]), (names[2:3], names[3:4]))]
    links.append(Link(tuple(names[4:6]), (names[6],), {"join": 0}))
    recipe = recipe_of(links, dict.fromkeys(names[7:], "spare"), "")
    (tmp_path / "recipe.yaml").write_text(recipe.as_yaml(remarks=names), encoding="utf-8")
    tensors = {names[place]: Held(np.array([place])) for place in (0, 2, 4, 5, 7, 8)}
    found = load_recipe(tmp_path / "recipe.yaml").apply(tensors, strict=True).tensors
    assert {name: tensor.read().tolist() for name, tensor in found.items()} == {
        names[1]: [0],
        names[3]: [2],
        names[6]: [4, 5],
    }


def test_joins_whose_patterns_would_take_each_others_names_are_written_out():
    links = [Link((f"x_{n}", f"x_a_{n}"), (f"y_{n}",), {"join": 0}) for n in range(2)]
    tensors = {name: Held(np.ones(1)) for link in links for name in reversed(link.sources)}
    assert list(recipe_of(links, {}, "").apply(tensors).tensors) == ["y_0", "y_1"]


def test_stars_in_names_from_the_command_line(tmp_path):
    values = np.arange(6.0).reshape(2, 3)
    a, b = {"a*": values, "ab": values + 1, "*": values + 2}, {"b*": values.T, "[*]{0}\\": values + 1, "no": values + 2}
    np.savez(tmp_path / "a.npz", **a)
    np.savez(tmp_path / "b.npz", **b)
    cli("match", tmp_path / "a.npz", tmp_path / "b.npz", "-o", tmp_path / "recipe.yaml")
    cli("convert", tmp_path / "a.npz", tmp_path / "c.npz", "--to", "npz", "--recipe", tmp_path / "recipe.yaml")
    assert all_bits(portamento.open(tmp_path / "c.npz")) == all_bits(b)


@pytest.mark.parametrize(
    ("text", "name", "matches"),
    [("a*", "ab", True), ("{{*}}", "{b}", True), ("a\\*", "a\\b", True), ("[*]", "[b]", True), ("a{*}", "ab", False)],
)
def test_only_a_star_alone_in_braces_is_literal(text, name, matches):
    assert (Pattern(text).match(name) is not None) == matches and Pattern(escape(text)).match(text) == {}


def test_a_literal_star_runs_backwards():
    recipe = Recipe.model_validate({"version": 1, "rules": [{"from": "a{*}.{n}", "to": "{n}.{*}"}]})
    assert list(recipe.inverse().apply({"3.*": Held(np.ones(1))}).tensors) == ["a*.3"]

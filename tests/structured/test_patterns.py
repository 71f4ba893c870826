"""A schema's pattern allows just the strings in which Python's `re` finds it."""

import itertools
import json
import math
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from ebbtide.request import Grammar
from ebbtide.scheduler.masks import ChoiceOutput, RequestMasks
from ebbtide.structured.lark import to_lark
from ebbtide.structured.matcher import allows
from ebbtide.structured.schema.rewrite import JsonStyle
from tests.effort import examples
from tests.structured.test_schemas import accepted
from tests.structured.walks import COMPILER, PIECES, RULES, Walker

WORDS = ["".join(each) for size in range(5) for each in itertools.product("ab.", repeat=size)]


def random_pattern(rng, depth=2):
    def piece():
        if depth and rng.random() < 0.4:
            opening = rng.choice(["(", "(?:", "(?=", "(?!"])
            group = opening + random_pattern(rng, depth - 1) + ")"
            return group + rng.choice(["", "*", "?"]) * (opening in ("(", "(?:"))
        if rng.random() < 0.3:
            return rng.choice(["^", "$", r"\b", "(?<=a)", r"(?<!\.)", "(?<!ab)"])
        return rng.choice(["a", "b", ".", r"\.", "[^a]", r"\w"]) + rng.choice(
            ["", "", "*", "{1,2}"]
        )

    ways = ("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))
    return "|".join(ways)


def test_look_around_and_anchors_mean_what_they_do_in_python():
    rng = random.Random(0)
    for _ in range(examples(75)):
        pattern = rng.choice(["", "^"]) + random_pattern(rng)
        schema = {"anyOf": [{"type": "string", "pattern": pattern}, {"type": "null"}]}
        assert accepted(schema, WORDS) == [w for w in WORDS if re.search(pattern, w)], pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[a-c[\]]{2}$", ["a[", "]c"], ["a", "ad"]),
        (r"^\/\_\é\u00e9\cI[\b]\x41\u{1F30A}\ud83c\udf0a$", ["/_éé\t\bA🌊🌊"], [""]),
        (r"^(?<n>x){,}][^]{2}[]?$", ["x{,}]a\n"], ["x{,}]a"]),
        (r"^[\w-.]+[a&&b][+--]$", ["a-.&,"], ["a &,"]),
        (r"^(?P<x>[]a])+?\Z", ["]a"], ["b"]),
        (r"(?i)^(?=.*a)\p{L}+[[:digit:]]$", ["éA1"], ["é1", "a"]),
        (r"^[a-z&&[^b]]$", ["a"], ["b", "&"]),
        (r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{4,}$", ["ab1C"], ["ab1c", "a 1C", "1C"]),
        (
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            ["1.25", "-100"],
            ["", "-."],
        ),
        (r"^(?!\.)(?!.*\.\.)([\w.]*)\w@(\w+\.)+[a-z]{2,}$", ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", ["P1DT2H"], ["P", "P1DT"]),
        (r"^.{0,100000}$", ["a"], ["\n"]),
    ],
)
def test_the_syntax_of_javascript_python_and_rust_is_read(pattern, good, bad):
    walker = Walker({"type": "string", "pattern": pattern})
    assert [
        each for each in good + bad if walker.takes(json.dumps(each, ensure_ascii=False))
    ] == good


@pytest.mark.parametrize(
    ("kind", "text"), [("regex", "[a-z]{1,90000}"), ("grammar", "root ::= [a-z]{1,90000}")]
)
def test_a_long_repetition_ends_before_the_lexer_is_full(kind, text):
    walker = Walker(text, kind)
    assert walker.takes("x" * 12_000)
    assert not walker.takes("x" * 12_001)


def test_a_long_counted_string_is_followed_again_in_a_new_automaton():
    schema = {"type": "string", "pattern": "^[^<]*$", "minLength": 4000}
    grammar = Grammar(to_lark("json", json.dumps(schema), JsonStyle()))
    rules = SimpleNamespace(**vars(RULES), mask_words=-(-len(PIECES) // 32))
    for length in (3999, 4000):
        text = ChoiceOutput(0, np.array(list(('"' + "日" * length).encode()), np.int32))
        masks = RequestMasks(None, grammar, COMPILER, rules).make([text], math.inf, is_apart=True)
        assert allows(masks[0], ord('"')) == (length == 4000)

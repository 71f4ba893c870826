"""What a prepared schema lets through, judged by `jsonschema` against the schema as it came."""

import itertools
import json
import random

import jsonschema
import pytest

from ebbtide.structured.lark import to_lark
from ebbtide.structured.llguidance import matcher_tokenizer, new_matcher
from ebbtide.structured.schema.rewrite import JsonStyle
from tests.structured.schemas import DIGIT, FLAG, WORD, record

BYTES = matcher_tokenizer([bytes([byte]) for byte in range(256)] + [b"<end>"], [], 256, [])
SCALARS = [None, True, 0, 1, 1.5, 10, "", "a", "abc"]
VALUES = [*SCALARS, [], [1], {}, *({key: value} for key in "ab" for value in SCALARS)]
VALUES += [{"a": a, "b": b} for a, b in itertools.product([True, 1, "a"], repeat=2)]


def accepted(schema, values):
    start = new_matcher(BYTES, to_lark("json", json.dumps(schema), JsonStyle()), 10_000)
    assert not start.is_error(), start.get_error()

    def is_accepted(value):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()

    return list(filter(is_accepted, values))


def test_no_value_that_matches_two_alternatives_can_be_written():
    leaves = [FLAG, DIGIT, WORD, {"const": "a"}, {"enum": [1, None]}, {"type": "array"}]
    leaves += [{"type": "number", "exclusiveMinimum": 1}, {"anyOf": [FLAG, WORD]}]
    rng = random.Random(0)

    def alternative():
        keys = sorted(rng.sample("ab", rng.randint(1, 2)))
        full = record(**{key: rng.choice(leaves) for key in keys})
        optional = full | {"required": keys[:1]}
        return rng.choice([rng.choice(leaves), full, optional, {"required": keys}])

    num_taken = 0
    for _ in range(200):
        schema = {"$defs": {"it": alternative()}}
        others = [alternative() for _ in range(rng.randint(1, 2))]
        schema["oneOf"] = [{"$ref": "#/$defs/it"}, *others]
        try:
            values = accepted(schema, VALUES)
        except ValueError:
            continue
        num_taken += bool(values)
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, values)), schema
    assert num_taken > 50


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            record(a=FLAG, b=FLAG)
            | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": True}, {"b": True}],
            [{}, {"a": True, "b": True}],
        ),
        ({"oneOf": [record(a=FLAG), record(b=FLAG)]}, [{"a": True}, {"b": True}], [{}]),
        ({"oneOf": [{"const": n, "title": "n"} for n in range(200)]}, [0, 199], [200]),
        ({"oneOf": [DIGIT, {"type": "number", "exclusiveMinimum": 9}]}, [9, 9.5], [0.5]),
        ({"oneOf": [DIGIT, {"type": "number"}], "x-guidance": {"lenient": True}}, [1], ["a"]),
        ({"$ref": "#/components/a~1b", "components": {"a/b": WORD | {"format": "x"}}}, ["a"], [1]),
        ({"$schema": "http://json-schema.org/schema#", **FLAG}, [True], [1]),
        ({"$schema": "https://json-schema.org/draft-07/schema", **FLAG}, [True], [1]),
        ({"$schema": "https://json-schema.org/draft/2020-12/schema", **FLAG}, [True], [1]),
        ({"type": "object", "properties": None, "required": None, "enum": None}, [{}], [1]),
        ({"const": None}, [None], [1]),
        ({"type": "object", "propertyNames": {"type": "string"}}, [{"a": 1}], [1]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"anyOf": [{"not": {}}, FLAG]}, [True], [1]),
        ({"properties": {"a": FLAG}, "unevaluatedProperties": False}, [{"a": True}], [{"b": 1}]),
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            [-(2**62), 2**62],
            [2**63],
        ),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-0.5, 10**18], ["a"]),
        ({**WORD, "pattern": "^(?!a)", "x-guidance": {"lenient": True}}, ["b"], [1]),
    ],
)
def test_schemas_as_their_generators_write_them_are_taken(schema, good, bad):
    assert accepted(schema, good + bad) == good


@pytest.mark.parametrize("opening", ['"', "/"])
def test_a_string_that_never_ends_is_scanned_once_and_hides_no_later_schema(opening):
    grammar = "a: " + (opening + "\\") * 200_000 + "x\nstart: %json {}"
    assert "{0,8}" in to_lark("grammar", grammar, JsonStyle())

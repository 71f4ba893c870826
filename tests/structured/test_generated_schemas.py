"""Schemas as pydantic and zod write them allow the natural answers, and only valid ones."""

import datetime
import decimal
import ipaddress
import itertools
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.structured.schemas import DIGIT, FLAG, WORD, Colour, array, record
from tests.structured.test_schemas import VALUES
from tests.structured.walks import Walker


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Crate(BaseModel):
    kind: Literal["crate"] = "crate"
    holds: Annotated["Crate | Cat", Field(discriminator="kind")] | None = None


class Switch(BaseModel, frozen=True):
    name: Literal["a", "ab"]
    is_on: bool


def compact(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    ("annotation", "natural"),
    [
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat", "lives": 3}),
        (Crate, {"kind": "crate", "holds": {"kind": "crate", "holds": {"kind": "cat"}}}),
        (set[str], ["b", "a", "ab", "a b", ""]),
        (set[Annotated[str, Field(pattern="^[ab]{2}$")]], ["bb", "ab", "ba", "aa"]),
        (set[Annotated[int, Field(ge=-1, le=11)]], [11, 1, 0, 10]),
        (set[Colour], ["green", "red"]),
        (frozenset[Switch], [{"name": "a", "is_on": True}, {"name": "a", "is_on": False}]),
        (set[frozenset[bool]], [[True], [], [False, True]]),
        (pydantic.conset(bool, min_length=2), [False, True]),
        (dict[Colour, bool], {"green": True}),
        (Annotated[dict[Colour, bool], Field(min_length=1)], {"green": True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
        (dict[Annotated[str, Field(pattern="^k", max_length=4)], bool], {"key": True}),
        (dict[Annotated[str, Field(pattern=r"^k\d$")], bool], {"k1": True}),
        (dict[datetime.date, bool], {"2024-02-29": True}),
        (dict[uuid.UUID, bool], {str(uuid.UUID(int=7)): True}),
        (tuple[bool, Colour], [True, "red"]),
        (pydantic.UUID4, "9b2f8c1e-5d3a-4c7b-8e6f-0a1b2c3d4e5f"),
        (pydantic.HttpUrl, "https://example.org/a?b=c"),
        (datetime.datetime, "2000-02-29T23:59:59Z"),
        (ipaddress.IPv4Network, "10.128.0.0/9"),
        (pydantic.IPvAnyAddress, "fe80::1"),
        (pydantic.IPvAnyNetwork, "2001:db8::/32"),
        (pydantic.IPvAnyInterface, "10.0.0.1/8"),
        (pydantic.conlist(bool, max_length=100_000), [True] * 3000),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_pydantic_takes_what_is_written_for_its_schema(annotation, natural):
    model = pydantic.create_model("Model", value=(annotation, ...))
    schema = model.model_json_schema()
    walker = Walker(schema)
    assert walker.takes(compact({"value": natural}))
    texts = walker.texts(12, liked='",}')
    assert texts
    for text in texts:
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"
    is_wild: bool


class Bird(BaseModel):
    age: bool = False
    kind: Literal["hen", "owl"] = "hen"


class Toad(BaseModel):
    age: None = None
    kind: Literal["toad"] = "toad"


BY_KIND = Field(discriminator="kind")


@pytest.mark.parametrize("is_lenient", [False, True], ids=["strict", "as in a tool"])
@pytest.mark.parametrize(
    "union",
    [
        Annotated[Fish | Dog, BY_KIND],
        Annotated[Bird | Toad, BY_KIND],
        Annotated[Annotated[Fish | Dog, BY_KIND] | Toad, BY_KIND],
        Annotated[
            Annotated[Fish, pydantic.Tag("fish")] | Annotated[Dog, pydantic.Tag("dog")],
            pydantic.Discriminator(lambda value: value.get("kind")),
        ],
    ],
    ids=["by a required key", "by another key's type", "nested", "by a function"],
)
def test_a_tag_is_written_even_if_other_keys_tell_the_classes_apart(union, is_lenient):
    model = pydantic.create_model("Model", value=(union, ...))
    walker = Walker(model.model_json_schema() | {"x-guidance": {"lenient": is_lenient}})
    for untagged in ({}, {"is_wild": True}, {"age": True}, {"age": None}):
        assert not walker.takes(compact({"value": untagged}))
    texts = walker.texts(6, liked='",}')
    assert texts
    for text in texts:
        model.model_validate_json(text)


def test_a_decimal_may_be_written_as_a_number_or_a_string():
    annotation = Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)]
    walker = Walker(pydantic.TypeAdapter(annotation).json_schema())
    assert walker.takes("12.5")
    assert walker.takes('"123.45"')


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
OPTIONAL = {"type": "object", "properties": {"a": FLAG, "b": FLAG, "c": FLAG}}
A, AB, ABC = (dict.fromkeys(keys, True) for keys in ("a", "ab", "abc"))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DRAFT_7 | OPTIONAL | {"dependencies": {"a": ["b"]}}, [{}, AB, {"c": True}], [A]),
        (DRAFT_7 | OPTIONAL | {"dependencies": {"a": record(z=DIGIT)}}, [A | {"z": 1}], [A]),
        (OPTIONAL | {"dependentRequired": {"a": ["b"], "b": ["c"]}}, [{}, ABC], [A, AB]),
        (
            OPTIONAL | {"if": record(a={"const": True}), "then": {"required": ["b"]}},
            [AB, {"a": False}, {}],
            [A],
        ),
        ({"type": "string", "not": {"enum": ["a", "b.c"]}}, ["", "ab", "bxc"], ["a", "b.c"]),
        ({"type": "integer", "not": {"const": 0}}, [-1, 1], [0]),
        (array(DIGIT) | {"contains": {"const": 7}}, [[7], [1, 7, 2]], [[], [1]]),
        (array(DIGIT) | {"contains": {"const": 7}, "maxContains": 1}, [[7, 1]], [[7, 7]]),
        ({"allOf": [record(a=FLAG), record(b=FLAG)], "unevaluatedProperties": False}, [AB], [ABC]),
        (OPTIONAL | {"minProperties": 2}, [AB, ABC], [A]),
        (OPTIONAL | {"maxProperties": 2}, [A, AB], [ABC]),
        (OPTIONAL | {"propertyNames": {"pattern": "^[ab]"}}, [AB], [ABC]),
        ({"propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}, [AB], [A, ABC]),
        (DRAFT_7 | {"items": [FLAG], "additionalItems": DIGIT}, [[True, 1]], [[True, True]]),
        (
            {"uniqueItems": True},
            [[1, True, "1", [1], 1.5]],
            [[1, 1.0], [AB, {"b": True, "a": True}]],
        ),
        ({"type": "array", "maxItems": 600}, [[1] * 600], [[1] * 601]),
        (record(s={"uniqueItems": True}, l={}), [{"s": [1], "l": [1, 1]}], [{"s": [1, 1], "l": 1}]),
        ({"properties": {f"k{n}": FLAG for n in range(1100)}}, [{"k0": True, "k1099": True}], []),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_keywords_that_llguidance_lacks_are_enforced(schema, good, bad):
    is_valid = jsonschema.validators.validator_for(schema)(schema).is_valid
    assert list(filter(is_valid, good + bad)) == good
    walker = Walker(schema)
    assert [each for each in good + bad if walker.takes(compact(each))] == good


def test_nullable_allows_null_as_in_openapi():
    assert Walker(WORD | {"nullable": True}).takes("null")
    assert not Walker(DRAFT_7 | WORD | {"nullable": True}).takes("null")


def test_no_mixture_of_conditions_lets_an_invalid_value_through():
    rng = random.Random(0)
    leaves = [FLAG, DIGIT, WORD, {"const": "a"}, {"enum": [1, None]}, {"required": ["a"]}]
    leaves += [{"pattern": "^a"}, {"minimum": 1}, {"minLength": 2}, {"type": "object"}, {}]
    lists = [list(each) for each in itertools.product([1, "a", True], repeat=2)]

    def schema(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(leaves)
        one, two, three = (schema(depth - 1) for _ in range(3))
        return rng.choice(
            [
                {"not": one},
                {"if": one, "then": two, "else": three},
                {"properties": {"a": one, "b": two}, "dependentRequired": {"a": ["b"]}},
                {"dependentSchemas": {"a": one}},
                {"contains": one, "uniqueItems": True},
                {"anyOf": [one, two], "unevaluatedProperties": False},
                {"allOf": [one, two]},
                {"propertyNames": one},
            ]
        )

    num_taken = 0
    for _ in range(150):
        given = schema(rng.randint(1, 3))
        try:
            walker = Walker(given)
        except ValueError:
            continue
        values = [each for each in VALUES + lists if walker.takes(compact(each))]
        num_taken += bool(values)
        assert list(filter(jsonschema.Draft202012Validator(given).is_valid, values)) == values, (
            given
        )
    assert num_taken > 100

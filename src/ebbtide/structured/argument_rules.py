"""Writes Lark for a tool's arguments where they are not one JSON object. It runs in the trial.

What is not spelt as JSON is written here, and every other value by `%json`. A text is allowed only
if the format's parser reads it back as the value that was meant.
"""

import copy
import functools
import re
from typing import Any, NamedTuple

import llguidance

from ebbtide.chat.tool_parsers.arguments import (
    ANY_PARAMETERS,
    ANY_VALUE,
    INTEGER,
    JSON_WORDS,
    NUMBER,
    PYTHON_WORDS,
    ArgumentSyntax,
    ParameterTypes,
    ValueType,
    apparent_kind,
    kind_of,
)
from ebbtide.structured.guards.table import LONGEST_TOKEN, Guard, text_guard
from ebbtide.structured.schema import formats
from ebbtide.structured.schema.alternatives import Alternative, Members, alternatives, standalone
from ebbtide.structured.schema.parts import Part, constants, item_schemas, subschemas, target_in
from ebbtide.structured.schema.patterns import rust_patterns, whole_regex
from ebbtide.structured.schema.rewrite import (
    JsonStyle,
    finished_schema,
    prepared_schema,
    restate_schema,
    string_patterns,
)
from ebbtide.structured.terms import Terms, literal

_ANY = "(?s:.*)"
# Of a bare string. At 4,000, llguidance gives up on finding whether any text fits.
_LONGEST_MINIMUM = 1000
_LONGEST_COUNTED = 2000  # beside a pattern, the lexer ran out of states at about 2,300
_OTHER_KEY = r"/[\p{L}\p{N}_$][\p{L}\p{N}_$.-]*/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\[\\'"nrt])*'/"""
_NOTES = frozenset(("title", "description", "default", "examples"))
_OF_STRINGS = ("pattern", "format", "contentEncoding", "minLength", "maxLength", "enum", "const")
_A_STRING = ValueType(frozenset(["string"]))


class CallSyntax(NamedTuple):
    """The call that a schema is for."""

    syntax: ArgumentSyntax
    starts: list[str]  # see `Guard.within`
    special_ids: dict[str, int]  # of the format's markers


class Rules:
    """Those that one grammar's tools add to it. Equal ones are written once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._declared: dict[str, str] = {}

    def rule(self, body: str) -> str:
        return self._names.setdefault(("rule", body), f"of_tools_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", body), f"OF_TOOLS_{len(self._names)}")

    def declare(self) -> str:
        """A name for a rule that may lead back to itself."""
        name = f"nested_of_tools_{len(self._declared)}"
        self._declared[name] = '""'  # stays so only if its tool is given up
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = body

    def lark(self) -> str:
        named = [(name, body) for (_, body), name in self._names.items()]
        return "".join(f"\n{name}: {body}" for name, body in (*named, *self._declared.items()))


def arguments_rule(
    schema: Part, call: CallSyntax, types: ParameterTypes, style: JsonStyle, rules: Rules
) -> tuple[str, list[Guard]]:
    """Changes the schema. `types` are those that the parser has. Raises ValueError."""
    if not schema.get("x-guidance"):  # it is no mere hint, so it is refused wherever JSON would be
        _check(prepared_schema(copy.deepcopy(schema), style, follows="")[0])
    kind = _QuotingWriter if call.syntax.quote else _Writer
    writer = kind(schema, call, types, restate_schema(schema, style, is_inline=True), rules)
    ways = alternatives([schema], writer.target)
    options = [option for way in ways for option in writer.objects(way)]
    if not options:
        raise ValueError("no arguments that this format can write fit it")
    return " | ".join(dict.fromkeys(options)), writer.guards


class _Writer:
    """One tool's."""

    def __init__(
        self,
        root: Part,
        call: CallSyntax,
        types: ParameterTypes,
        options: dict[str, Any],
        rules: Rules,
    ) -> None:
        self.target = functools.partial(target_in, root)
        self.guards = [Guard("", False, [], call.starts)]  # it ends those of the call before
        self._draft = {"$schema": root["$schema"]} if "$schema" in root else {}
        self._syntax, self._starts = call.syntax, call.starts
        self._term = Terms(call.special_ids)
        self._after_text = call.syntax.quote or call.syntax.after_value
        self._types = types
        self._options = options
        self._rules = rules

    def objects(self, way: Alternative) -> list[str]:
        if "object" not in way.kinds:
            return []
        if way.constants() is not None:
            raise ValueError("enum and const cannot be enforced on all the arguments at once")
        keys = way.keys()
        if self._syntax.quote:
            keys = {key: keys[key] for key in sorted(keys, key=str.lower)}
        arguments = {key: self._argument(key, way.schemas_under(key)) for key in keys}
        if any(keys[key] and not arguments[key] for key in keys):
            return []
        others = self._other_arguments(way)
        possible = {key: is_required for key, is_required in keys.items() if arguments[key]}
        return [
            self._sequence(members, arguments, others)
            for members in way.members(possible)
            if others or not members.least_others
        ]

    def _sequence(self, members: Members, arguments: dict[str, str], other: str) -> str:
        separator = self._term(self._syntax.separator)
        items = [(arguments[key], is_required) for key, is_required in members.keys.items()]
        if other and members.most_others != 0:
            least = max(members.least_others - 1, 0)
            most = "" if members.most_others is None else members.most_others - 1
            more = "" if most == 0 else f"({separator} {other}){{{least},{most}}}"
            items.append((f"{other} {more}", members.least_others > 0))
        some = ""  # a rule for at least one of the items so far
        may_be_empty = True
        for item, is_required in items:
            if not some:
                some = self._rules.rule(item)
            else:
                longer = f"{some} ({separator} {item}){'' if is_required else '?'}"
                some = self._rules.rule(f"{longer} | {item}" if may_be_empty else longer)
            may_be_empty &= not is_required
        return f"{some}?" if some and may_be_empty else some or '""'

    def _argument(self, key: str, schemas: list[Any]) -> str:
        """Empty if there is no way to write it."""
        if not self._syntax.can_write(key):
            return ""
        start = self._syntax.before_key + key + self._syntax.after_key
        value = self._value(schemas, self._types.of(key), start)
        return value and f"{self._term(start)} {value}"

    def _other_arguments(self, way: Alternative) -> str:
        """Any one whose key is not listed. Empty if there is none."""
        syntax, patterns = self._syntax, way.key_patterns()
        regexes = {each: _regex(rust_patterns(each, may_split=False)[0]) for each in patterns}
        taken = [literal(key) for key in (*way.keys(), *self._types.listed)]
        options = []
        for pattern in (*patterns, None):
            if value := self._value(way.schemas_under_others(pattern), self._types.others, None):
                terms = [_OTHER_KEY, *([] if pattern is None else [regexes[pattern]])]
                if unfit := taken + [regexes[each] for each in patterns if each != pattern]:
                    terms.append(f"~({' | '.join(unfit)})")
                key = self._between(syntax.before_key, " & ".join(terms), syntax.after_key)
                options.append(f"{key} {value}")
        return self._rules.rule(" | ".join(options)) if options else ""

    def _value(self, schemas: list[Any], value_type: ValueType, follows: str | None) -> str:
        """With what the format writes after it. Empty if no value fits."""
        syntax = self._syntax
        ways = alternatives(schemas, self.target)
        kinds = value_type.kinds & frozenset().union(*(way.kinds for way in ways))
        strings = [way for way in ways if "string" in way.kinds & kinds]
        options = []
        if syntax.not_in_text and strings:
            if all(part.keys() <= _NOTES for part in strings[0].parts):
                return self._text(f"/{_ANY}/")  # however it is read, it fits
            options += [self._bare_string(way, value_type, follows) for way in strings]
            kinds -= {"string"}
        elif strings:
            options += map(self._single_quoted, strings)
        literals = [self._json(schemas, kinds, follows)] if kinds else []
        for word, value in PYTHON_WORDS.items() if syntax.has_python_words else ():
            if kind_of(value) in kinds and any(_allows(way, value) for way in ways):
                literals.append(literal(word))
        options += [f"{each} {self._term(syntax.after_value)}" for each in literals if each]
        body = " | ".join(dict.fromkeys(filter(None, options)))
        return body and self._rules.rule(body)

    def _json(self, schemas: list[Any], kinds: frozenset[str], follows: str | None) -> str:
        schema = self._draft | standalone([*schemas, {"type": sorted(kinds)}], self.target)
        text, guards = finished_schema(schema, self._options, follows)
        if not _is_satisfiable(text):
            return ""
        self.guards += [guard._replace(within=self._starts) for guard in guards]
        return self._rules.rule(f"%json {text}")

    def _single_quoted(self, way: Alternative) -> str:
        """Python's other way to write a string, where the schema asks little of it."""
        keywords = {keyword for part in way.parts for keyword in part.keys() & _OF_STRINGS}
        if not keywords <= {"enum", "const"}:
            return ""
        if (values := way.constants()) is None:
            return self._rules.terminal(_SINGLE_QUOTED)
        texts = [repr(value) for value in values if isinstance(value, str)]
        quoted = [literal(text) for text in texts if text.startswith("'")]
        return self._rules.terminal(" | ".join(quoted)) if quoted else ""

    def _bare_string(self, way: Alternative, value_type: ValueType, follows: str | None) -> str:
        parts = [{key: part[key] for key in _OF_STRINGS if key in part} for part in way.parts]
        if any(parts):
            schema = {"type": "string", "allOf": copy.deepcopy(parts)}
            if not _is_satisfiable(finished_schema(schema, self._options, None)[0]):
                return ""
        terms = [_regex(pattern) for part in parts for pattern in self._patterns(part)]
        least, most = way.bounds("Length")
        if least > _LONGEST_MINIMUM:
            raise ValueError(f"minLength is {least:,}, and the limit here is {_LONGEST_MINIMUM:,}")
        values = way.constants()
        if values is not None:
            texts = [each for each in values if self._reads_as_itself(each, value_type)]
            if not texts:
                return ""
            terms.append(f"({' | '.join(map(literal, texts))})")
        # The lexer takes states for each character that it counts, and a guard takes none.
        is_free = not terms and value_type.kinds.isdisjoint(("array", "object"))
        if is_free and follows is not None and most is not None and most > LONGEST_TOKEN:
            self._guard_text(follows, most)
            most = None
        longest = "" if most is None else min(most, _LONGEST_COUNTED)
        terms.append(f"/(?s:.{{{least},{longest}}})/")
        if values is None and (literals := self._literal_starts(value_type.kinds)):
            terms.append(f"~/{literals}/")
        return self._text(" & ".join(terms))

    def _guard_text(self, follows: str, most: int) -> None:
        end = self._term.first_part(self._after_text)
        self.guards.append(text_guard(follows, end, most, self._starts))

    def _patterns(self, part: Part) -> list[str]:
        patterns = string_patterns(part, bool(self._options.get("lenient")))
        if (name := part.get("format")) in formats.KNOWN_TO_LLGUIDANCE:
            patterns.append(f"^(?:{formats.BARE_PATTERNS[name]})$")
        return list(dict.fromkeys(patterns))

    def _reads_as_itself(self, value: object, value_type: ValueType) -> bool:
        if not isinstance(value, str) or re.match(self._syntax.not_in_text, value):
            return False
        kind = apparent_kind(value, self._syntax.has_python_words)
        return kind == "string" or kind not in value_type.kinds or value in value_type.strings

    def _literal_starts(self, kinds: frozenset[str]) -> str:
        """A regex for the texts that begin as a value of another kind.

        The lexer never steps back, so a string may not even go on as such a value's end begins.
        """
        words = JSON_WORDS | PYTHON_WORDS if self._syntax.has_python_words else JSON_WORDS
        lines = [word for word, value in words.items() if kind_of(value) in kinds]
        if "integer" in kinds:
            lines.append(NUMBER if "number" in kinds else INTEGER)
        starts = [rf"{line}(\x{{{ord(self._after_text[0]):x}}}{_ANY})?" for line in lines]
        starts += [rf"\{c}{_ANY}" for c, kind in (("[", "array"), ("{", "object")) if kind in kinds]
        return "|".join(starts)

    def _text(self, terms: str) -> str:
        """One lexeme with its end, since any other would run on into the closing tag."""
        unfit = llguidance.regex_to_lark(self._syntax.not_in_text, "")
        return self._between(self._syntax.quote, f"{terms} & ~/({unfit}){_ANY}/", self._after_text)

    def _between(self, before: str, terms: str, after: str) -> str:
        """One lexeme, but for special tokens, which no regex matches."""
        term = self._term
        start, end = term.plain_end(before), term.plain_start(after)
        lexeme = self._rules.terminal(f"{term(start)} ({terms}) {term(end)}".strip())
        around = term(before.removesuffix(start)), term(after.removeprefix(end))
        return f"{around[0]} {lexeme} {around[1]}".strip()


class _QuotingWriter(_Writer):
    """For a syntax with a `quote`, in which arrays and objects are not JSON either."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_nested = False
        self._nested: dict[frozenset[int], str] = {}  # rules, by the ids of their schemas
        self._reached_again: set[str] = set()

    def _value(self, schemas: list[Any], value_type: ValueType, follows: str | None) -> str:
        if self._is_nested:
            return self._nested_value(schemas)
        if any(map(_needs_json, subschemas(schemas, self.target))):
            return self._json(schemas, value_type.kinds, follows) if value_type.kinds else ""
        types, self._types, self._is_nested = self._types, ANY_PARAMETERS, True
        body = self._any_of(schemas, value_type, follows)
        self._types, self._is_nested = types, False
        return body and self._rules.rule(body)

    def _nested_value(self, schemas: list[Any]) -> str:
        key = frozenset(id(schema) for schema in schemas if schema is not True)
        if key in self._nested:
            self._reached_again.add(self._nested[key])
            return self._nested[key]
        name = self._nested[key] = self._rules.declare()
        if body := self._any_of(schemas, ANY_VALUE, None):
            self._rules.define(name, body)
        elif name in self._reached_again:
            raise ValueError("no value fits a part of it that refers to itself")
        else:
            self._nested[key] = ""
        return self._nested[key]

    def _any_of(self, schemas: list[Any], value_type: ValueType, follows: str | None) -> str:
        options = []
        scalars = frozenset[str]()
        for way in alternatives(schemas, self.target):
            kinds = way.kinds & value_type.kinds
            scalars |= kinds - {"string", "array", "object"}
            if "string" in kinds:
                options.append(self._bare_string(way, _A_STRING, follows))
            if "array" in kinds:
                options.append(self._array(way))
            if "object" in kinds:
                options += [f'"{{" {members} "}}"' for members in self.objects(way)]
        if scalars:
            options.append(self._json(schemas, scalars, None))
        return " | ".join(dict.fromkeys(filter(None, options)))

    def _array(self, way: Alternative) -> str:
        arrays = list(map(item_schemas, way.parts))
        num_first = max((len(first) for first, _ in arrays), default=0)
        least, most = way.bounds("Items")
        items = []  # a rule for each of the first, and then one for all others
        for index in range(num_first + 1):
            schemas = [[*first, rest][min(index, len(first))] for first, rest in arrays]
            item = "" if index == most else self._nested_value(schemas)
            if not item:
                most = index
                break
            items.append(item)
        if most is not None and most < least:
            return ""
        rest = ""  # from the last item backwards
        for index, item in reversed(list(enumerate(items))):
            if index == num_first and most != index + 1:
                longest = "" if most is None else most - index - 1
                rest = f'("," {item}){{{max(least - index - 1, 0)},{longest}}}'
            rest = self._rules.rule(f"{literal(',') if index else ''} {item} {rest}")
            rest += "" if index < least else "?"
        return f'"[" {rest} "]"'

    def _guard_text(self, follows: str, most: int) -> None:
        for before in "{,":  # or it would hold for every key that ends as this one does
            super()._guard_text(before + follows + self._syntax.quote, most)


def _needs_json(part: Part) -> bool:
    """Guards follow only JSON, which the parser reads too."""
    has_containers = any(isinstance(value, list | dict) for value in constants(part))
    return has_containers or part.get("uniqueItems") is True


def _allows(way: Alternative, word: bool | None) -> bool:
    values = way.constants()
    return kind_of(word) in way.kinds and (values is None or any(v is word for v in values))


def _check(text: str) -> None:
    if problem := _problem_of(text):
        raise ValueError(problem)


def _is_satisfiable(text: str) -> bool:
    """Raises ValueError if it does not compile for another reason."""
    if "Unsatisfiable schema" in _problem_of(text):
        return False
    _check(text)
    return True


@functools.lru_cache(maxsize=256)
def _problem_of(text: str) -> str:
    problem = llguidance.LLMatcher.validate_grammar(f"start: %json {text}")
    return re.sub(r"^at 1\(\d+\): ", "", problem)


def _regex(pattern: str) -> str:
    """A term for the texts in which the pattern is found."""
    return f"/{llguidance.regex_to_lark(whole_regex(pattern), 'dw')}/"

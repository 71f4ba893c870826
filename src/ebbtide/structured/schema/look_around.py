"""Writes a regex that looks ahead or behind as one that does not, by way of its automaton.

A state is a formula over what remains to be matched, and a character leads to its derivative.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from ebbtide.structured.schema.regex_syntax import (
    ANY_TEXT,
    END,
    LAST_CODE_POINT,
    Alternation,
    Characters,
    Concat,
    Look,
    Node,
    Repeat,
    complement,
)

MAX_LOOK_AROUND_STATES = 1000
_EMPTY = Concat(())


class _Formula(NamedTuple):
    operator: str  # "and", "or", "not", or "match": the text starts with the nodes in turn
    operands: "frozenset[_Formula] | tuple[Node, ...]"


_TRUE, _FALSE = _Formula("and", frozenset()), _Formula("or", frozenset())
# The whole regex's formula, and then one for each look behind, which is true where that matches.
_State: TypeAlias = tuple[_Formula, ...]


def without_look_around(node: Node) -> Node | None:
    """Matches as a whole the texts in which `node` is found. None if there are none."""
    nodes = list(descendants(node))
    if any(getattr(each, "named", "") or getattr(each, "flags", "") for each in nodes):
        raise ValueError("it combines look-around with flags or Unicode classes")
    alphabet = _alphabet({each for each in nodes if isinstance(each, Characters)})
    behind = dict.fromkeys(n.body for n in nodes if isinstance(n, Look) and not n.is_ahead)
    first = _match((ANY_TEXT, node)), *(_match((ANY_TEXT, body, END)) for body in behind)
    states, numbers = [first], {first: 0}
    targets: list[list[int]] = []  # [states, alphabet]
    accepts = []
    for state in states:
        step = _Derivatives(state, list(behind))
        accepts.append(step.after(state[0], None) == _TRUE)
        targets.append([])
        for letter in alphabet:
            following = tuple(step.after(each, letter.ranges[0][0]) for each in state)
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            targets[-1].append(numbers[following])
        if len(states) > MAX_LOOK_AROUND_STATES:
            raise ValueError(f"its look-around takes over {MAX_LOOK_AROUND_STATES:,} states")
    return _as_regex(alphabet, targets, accepts)


def descendants(node: Node) -> Iterator[Node]:
    """With the node itself, which comes last."""
    match node:
        case Concat(children) | Alternation(children):
            for child in children:
                yield from descendants(child)
        case Repeat(body) | Look(body):
            yield from descendants(body)
    yield node


class _Derivatives:
    """At one place in the text."""

    def __init__(self, state: _State, behind: list[Node]) -> None:
        self._is_behind: dict[Node, bool] = {}
        for body, formula in zip(behind, state[1:], strict=True):  # inner ones come first
            self._is_behind[body] = self.after(formula, None) == _TRUE

    def after(self, formula: _Formula, code: int | None) -> _Formula:
        """What the rest must satisfy after a character. At the end, None, it is true or false."""
        if isinstance(formula.operands, tuple):
            return self._expand(formula.operands, code, frozenset())
        operands = (self.after(each, code) for each in formula.operands)
        if formula.operator == "not":
            return _negated(next(operands))
        return _joined(formula.operator, operands)

    def _expand(
        self, nodes: tuple[Node, ...], code: int | None, loops: frozenset[tuple[Node, ...]]
    ) -> _Formula:
        """`loops` have been entered with no character taken, so entering again adds nothing."""
        if not nodes:
            return _TRUE
        rest = nodes[1:]
        match nodes[0]:
            case Characters() as characters:
                return _match(rest) if code is not None and _has(characters, code) else _FALSE
            case Concat(parts):
                return self._expand(parts + rest, code, loops)
            case Alternation(options):
                return _joined("or", (self._expand((o, *rest), code, loops) for o in options))
            case Repeat(body, least, most):
                ways = [] if least else [self._expand(rest, code, loops)]
                if most != 0 and nodes not in loops:
                    again = Repeat(body, max(least - 1, 0), most and most - 1)
                    ways.append(self._expand((body, again, *rest), code, loops | {nodes}))
                return _joined("or", ways)
            case Look(body, is_ahead, is_positive):
                if is_ahead:
                    found = self._expand((body,), code, frozenset())
                else:
                    found = _TRUE if self._is_behind[body] else _FALSE
                holds = found if is_positive else _negated(found)
                return _joined("and", (holds, self._expand(rest, code, loops)))


def _match(nodes: tuple[Node, ...]) -> _Formula:
    return _Formula("match", nodes) if nodes else _TRUE


def _negated(formula: _Formula) -> _Formula:
    return {_TRUE: _FALSE, _FALSE: _TRUE}.get(formula) or _Formula("not", frozenset([formula]))


def _joined(operator: str, formulas: Iterable[_Formula]) -> _Formula:
    decisive = _FALSE if operator == "and" else _TRUE
    operands: set[_Formula] = set()
    for each in formulas:
        if each == decisive:
            return decisive
        is_alike = each.operator == operator
        operands |= each.operands if is_alike and isinstance(each.operands, frozenset) else {each}
    return operands.pop() if len(operands) == 1 else _Formula(operator, frozenset(operands))


def _has(characters: Characters, code: int) -> bool:
    return any(low <= code <= high for low, high in characters.ranges) != characters.is_negated


def _alphabet(classes: set[Characters]) -> list[Characters]:
    """Sets of characters that no class tells apart."""
    cuts = {cut for each in classes for low, high in each.ranges for cut in (low, high + 1)}
    letters: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, end in itertools.pairwise(sorted(cuts | {0, LAST_CODE_POINT + 1})):
        letters.setdefault(tuple(_has(each, low) for each in classes), []).append((low, end - 1))
    return [Characters(tuple(ranges)) for ranges in letters.values()]


def _merge_equal_states(targets: list[list[int]], accepts: list[bool]) -> list[int]:
    """Moore's algorithm. Returns each state's group, and the first state's is 0."""
    groups, count = [int(each) for each in accepts], 0
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        rows = zip(groups, targets, strict=True)
        signs = [(group, *(groups[each] for each in row)) for group, row in rows]
        groups = [numbers.setdefault(sign, len(numbers)) for sign in signs]
        if len(numbers) == count:
            return groups
        count = len(numbers)


def _as_regex(
    alphabet: list[Characters], targets: list[list[int]], accepts: list[bool]
) -> Node | None:
    """Takes the states out one by one, those with the fewest paths through them first."""
    groups = _merge_equal_states(targets, accepts)
    entry, exit_ = -1, -2
    edges: dict[int, dict[int, Node]] = {entry: {0: _EMPTY}}
    for group, row, is_accepting in zip(groups, targets, accepts, strict=True):
        edges[group] = {exit_: _EMPTY} if is_accepting else {}
        for letter, target in zip(alphabet, row, strict=True):
            _add_edge(edges[group], groups[target], letter)
    while inner := sorted(edges.keys() - {entry}):
        num_sources = Counter(itertools.chain.from_iterable(edges.values()))
        state = min(inner, key=lambda each: len(edges[each]) * num_sources[each])
        outgoing = edges.pop(state)
        loop = (Repeat(outgoing.pop(state), 0, None),) if state in outgoing else ()
        for of_source in edges.values():
            if (before := of_source.pop(state, None)) is not None:
                for target, after in outgoing.items():
                    _add_edge(of_source, target, Concat((before, *loop, after)))
    return edges[entry].get(exit_)


def _add_edge(outgoing: dict[int, Node], target: int, label: Node) -> None:
    other = outgoing.get(target)
    if isinstance(other, Characters) and isinstance(label, Characters):
        outgoing[target] = Characters(complement(complement(other.ranges + label.ranges)))
    else:
        outgoing[target] = label if other is None else Alternation((other, label))

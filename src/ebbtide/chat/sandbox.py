"""Runs chat templates in the dialect of Jinja that transformers defines, within limits.

Jinja's sandbox keeps a template away from Python. The limits here end one that runs away: the clock
is read at every turn of a loop and every call, and sizes are checked wherever values grow.
"""

import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ebbtide.types import allowance
from ebbtide.types.errors import InvalidRequestError

MAX_TEMPLATE_CHARACTERS = 2**18
MAX_VALUE_LENGTH = 2**25  # of the rendered text, and of any string or list on the way
MAX_CPU_SECONDS = 2.0
_MAX_INTEGER_BITS = 2**16
_MAX_CAUSE_CHARACTERS = 500
# Filters and string methods whose result is as long as a number that they are given.
_TAKE_A_WIDTH = frozenset(
    {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}
)
_MAX_WIDTH = 2**16
_SHORT_VALUE = 4096
_LIVE_COPIES = 4  # a template joins a message to its markers in several steps
_PART_BYTES = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({str, int, bool, list, dict, type(None)})


class _Deadline:
    """Counts the thread's CPU time, so that a busy machine refuses nothing."""

    def __init__(self) -> None:
        self._cpu_end = time.thread_time() + MAX_CPU_SECONDS
        # Reading CPU time is a system call, and it cannot run out sooner than the cheap clock.
        self._next_look = time.monotonic() + MAX_CPU_SECONDS

    def check(self) -> None:
        if time.monotonic() < self._next_look:
            return
        left = self._cpu_end - time.thread_time()
        if left <= 0:
            raise jinja2.TemplateError(f"it ran for more than {MAX_CPU_SECONDS:g} seconds")
        self._next_look = time.monotonic() + left


_deadline: ContextVar[_Deadline] = ContextVar("deadline")


def _check_length(length: int) -> None:
    if length > MAX_VALUE_LENGTH:
        raise jinja2.TemplateError(f"it made a value longer than {MAX_VALUE_LENGTH:,}")


def _check_widths(arguments: Iterable[object]) -> None:
    if any(isinstance(argument, int) and argument > _MAX_WIDTH for argument in arguments):
        raise jinja2.TemplateError(f"it asked for a width above {_MAX_WIDTH:,}")


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
        if len(value) > _SHORT_VALUE:
            allowance.borrow(_LIVE_COPIES * sys.getsizeof(value))
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    check = _deadline.get().check
    for item in items:
        check()
        yield item


def _bounded_join(parts: Iterable[str]) -> str:
    kept = []
    length = 0
    width = 1  # bytes a character, once they are joined
    for part in parts:
        length += len(part)
        _check_length(length)
        width = width if part.isascii() else 4
        kept.append(part)
        if length > _SHORT_VALUE:
            allowance.borrow(_LIVE_COPIES * width * length + _PART_BYTES * len(kept))
    return "".join(kept)


def _with_bounded_width(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(value: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_widths([*args, *kwargs.values()])
        return function(value, *args, **kwargs)

    return checked


class _AddLimits(NodeTransformer):
    """Puts the checks that Jinja has no hook for into a parsed template."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = self._through("_timed", node.iter)
        elif isinstance(node, nodes.Concat | nodes.Filter):
            return self._through("_bounded", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts the keys and escapes HTML, which models were not trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indenting a deep value makes it hundreds of times longer.
    return encoder.encode(value) if indent is None else _bounded_join(encoder.iterencode(value))


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})
    concat = staticmethod(_bounded_join)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,
        )
        self.globals.update(raise_exception=_raise_exception, strftime_now=_format_now)
        del self.globals["lipsum"]
        self.filters.update(tojson=_to_json, _bounded=_bounded, _timed=_timed)
        for name in _TAKE_A_WIDTH.intersection(self.filters):
            self.filters[name] = _with_bounded_width(self.filters[name])

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Plain data skips the checks, which are most of the time that a long chat takes.

        Some templates go through all messages for each one.
        """
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is dict and attribute == "get":
            return obj.get
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, ...)
            if type(value) in _PLAIN_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _deadline.get().check()
        name = getattr(function, "__name__", None)
        if name == "get" and type(getattr(function, "__self__", None)) is dict and args:
            return _bounded(function(*args))  # as in `getattr`
        if name in _TAKE_A_WIDTH:
            _check_widths([*args, *kwargs.values()])
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _bounded(left + right)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError(f"it made a number of over {_MAX_INTEGER_BITS:,} bits")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(times, int):
                _check_length(len(items) * times)
                allowance.borrow(sys.getsizeof(items) * times)
        return super().call_binop(context, operator, left, right)


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise InvalidRequestError(
            f"The chat template has {len(source):,} characters; the limit is "
            f"{MAX_TEMPLATE_CHARACTERS:,}.",
            "chat_template",
        )
    sandbox = _Sandbox()
    try:
        tree = _AddLimits().visit(sandbox.parse(source))
        return sandbox.from_string(tree.set_environment(sandbox))
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError, MemoryError) as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InvalidRequestError(
            f"The chat template is not valid Jinja{line}: {_cause(error)}", "chat_template"
        ) from None


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    _deadline.set(_Deadline())
    try:
        return template.render(variables)
    except Exception as error:  # a template is a program, and may raise whatever Python can
        raise InvalidRequestError(
            f"The chat template failed on these messages: {_cause(error)}", "messages"
        ) from None


def _cause(error: Exception) -> str:
    words = str(error)[:_MAX_CAUSE_CHARACTERS].encode(errors="replace").decode().split()
    return " ".join(words) or type(error).__name__

"""The part of the public surface that can be read off the code: Python names, flags, variables."""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import ebbtide
from ebbtide.cli.commands import PROGRAM, Menu
from ebbtide.config.engine import ALL_GROUPS
from ebbtide.config.parsing.arguments import placeholder
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.parsing.flag_parser import FlagParser
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS

SOURCE = Path(ebbtide.__file__).parent
PUBLIC_MODULES = (
    "ebbtide",
    "ebbtide.engine.arg_utils",
    "ebbtide.engine.async_llm_engine",
    "ebbtide.engine.llm_engine",
    "ebbtide.entrypoints.llm",
    "ebbtide.inputs",
    "ebbtide.logprobs",
    "ebbtide.lora.request",
    "ebbtide.outputs",
    "ebbtide.sampling_params",
    "ebbtide.utils",
    "ebbtide.utils.argparse_utils",
    "ebbtide.utils.print_utils",
    "ebbtide.v1.engine.async_llm",
    "ebbtide.v1.engine.llm_engine",
)
# Read as text: importing it needs Ray, and takes seconds.
PUBLIC_SOURCES = ("cluster/data.py",)

Entries = Iterator[tuple[str, str]]  # a name, and all that users rely on about it


def entries() -> Entries:
    yield from _settings()
    yield from _commands(PROGRAM, "ebbtide")
    yield from _python()
    yield from _in_source()


def _settings() -> Entries:
    for name, setting in settings_of(*ALL_GROUPS).items():
        flag = flag_of(name)
        facts = [f"default {setting.default!r}"]
        if setting.minimum is not None:
            facts.append(f"at least {setting.minimum}")
        if setting.maximum is not None:
            facts.append(f"at most {setting.maximum}")
        yield f"setting {flag}", ", ".join(facts)
        if (form := placeholder(setting)).startswith("{"):
            yield from ((f"setting {flag} {each}", "a choice") for each in form[1:-1].split(","))
        yield from ((f"setting {alias}", f"is {flag}") for alias in setting.aliases)
    for name, entry in VLLM_FLAGS.items():
        if entry.is_harmless:
            for flag in (flag_of(name), *entry.aliases):
                yield f"setting {flag}", "has no effect"
        elif entry.neutral and not entry.is_switch:
            yield f"setting {flag_of(name)}", f"only {' or '.join(entry.neutral)}"


def _commands(menu: Menu, program: str) -> Entries:
    for word, command in menu.commands.items():
        name = f"{program} {word}"
        if isinstance(command, Menu):
            yield from _commands(command, name)
            continue
        parser = FlagParser(add_help=False)
        importlib.import_module(command.module).add_arguments(parser)
        own = [action for action in parser._actions if not action.dest.startswith("setting:")]
        yield f"command {name}", "takes the settings" if own != parser._actions else "exists"
        for action in own:
            first, *others = action.option_strings or [str(action.metavar or action.dest)]
            yield f"command {name} {first}", _describe_flag(action)
            yield from ((f"command {name} {other}", f"goes with {first}") for other in others)
            for choice in action.choices or ():
                yield f"command {name} {first} {choice}", "a choice"


def _describe_flag(action: argparse.Action) -> str:
    if action.required:
        return "required"
    # A default that is filled in later stands only in the help.
    stated = re.search(r"\((?:default: ([^)]*)|(\d+))\)", action.help or "")
    if action.default is None and stated and "%(" not in stated[0]:
        return f"default {stated[1] or stated[2]}"
    return f"default {_shown(action.default)}"


def _python() -> Entries:
    seen: dict[int, str] = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if id(value) in seen:
                yield f"python {path}", f"is {seen[id(value)]}"
                continue
            seen[id(value)] = path
            if inspect.isclass(value):
                yield from _class(path, value)
            elif inspect.isfunction(value):
                yield from _callable(path, value)
            else:
                yield f"python {path}", "exists"


def _class(path: str, kind: type[Any]) -> Entries:
    if issubclass(kind, enum.Enum):
        yield from ((f"python {path}.{each.name}", repr(each.value)) for each in kind)
        return
    if issubclass(kind, BaseException):
        for base in kind.__mro__[1:-2]:  # what `except` catches it by
            yield f"python {path} except {base.__name__}", "catches it"
        return
    if issubclass(kind, dict):
        for key in kind.__annotations__:
            yield f"python {path}[{key}]", "a key"
        return
    yield from _callable(path, kind)
    fields = inspect.signature(kind).parameters
    for base in kind.__mro__:
        if base.__module__.startswith("ebbtide"):
            for name in vars(base).keys() - fields.keys():
                member = getattr(kind, name, None)
                if name.startswith("_"):
                    continue
                if inspect.isroutine(member):
                    yield from _callable(f"{path}.{name}", member)
                else:
                    yield f"python {path}.{name}", "an attribute"


def _callable(path: str, function: Any) -> Entries:
    """A parameter has an entry of its own, so that a new, optional one changes no other."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    required = ", ".join(p.name for p in named if p.default is p.empty)
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"python {path}", f"{'async, ' if is_async else ''}needs ({required})"
    for place, parameter in enumerate(parameters, 1):
        facts = [parameter.kind.description]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts = [f"place {place}"]
        if parameter.default is not parameter.empty:
            facts.append(f"default {_shown(parameter.default)}")
        yield f"python {path}({parameter.name})", ", ".join(facts)


def _shown(default: Any) -> str:
    if isinstance(default, enum.Enum):
        return default.name
    if isinstance(default, PurePath):
        return str(default)
    is_plain = default is None or isinstance(default, int | float | str | tuple | list | dict)
    return repr(default) if is_plain or dataclasses.is_dataclass(default) else "made anew"


def _in_source() -> Entries:
    for path in SOURCE.rglob("*.py"):
        text, place = path.read_text(), path.relative_to(SOURCE)
        for name in re.findall(r'"((?:EBBTIDE|VLLM)_[A-Z_]+)"', text):
            yield f"variable {name}", "is read"
        # Also those that only some servers have. A running server adds their kinds and labels.
        if place.parts[0] not in ("bench", "cli"):
            for name in re.findall(r'"((?:ebbtide|vllm):\w+)"', text):
                yield f"metric {name}", "exists"
        if place.parts[0] == "entrypoints" and '"__main__"' in text:
            yield f"module ebbtide.{'.'.join(place.with_suffix('').parts)}", "runs"
        if place.as_posix() in PUBLIC_SOURCES:
            yield from _functions_in(f"ebbtide.{'.'.join(place.with_suffix('').parts)}", text)


def _functions_in(module: str, text: str) -> Entries:
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            yield f"python {module}.{node.name}", f"({ast.unparse(node.args)})"

"""Puts the settings on a command's parser, and reads back its flags and its config file."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from ebbtide.config.engine import (
    ALL_GROUPS,
    ENGINE_GROUPS,
    EngineSettings,
    refuse_process_settings,
)
from ebbtide.config.layers import MAX_MODELS, ServeSettings, merge_layers
from ebbtide.config.parsing.checking import COMMAND_LINE, Given, Setting, flag_of, settings_of
from ebbtide.config.parsing.values import alternatives, parse_bytes
from ebbtide.config.parsing.vllm_flags import SHORT_FLAGS, VLLM_FLAGS
from ebbtide.types.errors import SettingsError

# Keeps the settings in a namespace apart from the command's own arguments.
_PREFIX = "setting:"


def add_engine_arguments(parser: argparse.ArgumentParser, default_model: str | None = None) -> None:
    """For a command that runs one model in its own process."""
    default = f" (default: {default_model})" if default_model else ""
    parser.add_argument(
        "models", nargs="?", metavar="MODEL", help=f"a hub id, a folder or a GGUF file{default}"
    )
    parser.set_defaults(default_model=default_model)
    _add_settings(parser, shown=ENGINE_GROUPS)


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a server's settings, and any number of models."""
    parser.add_argument("models", nargs="*", metavar="MODEL", help="hub ids, folders or GGUF files")
    parser.set_defaults(default_model=None)
    _add_settings(parser, shown=ALL_GROUPS)


def add_keyword_flags(parser: argparse.ArgumentParser) -> None:
    """For another program's parser: the keywords of `LLM()`, each under its own name."""
    for name in settings_of(*ENGINE_GROUPS):
        if flag_of(name) not in parser._option_string_actions:
            add_keyword_flag(parser, name)
    if flag_of("data_parallel_size") not in parser._option_string_actions:
        add_keyword_flag(parser, "data_parallel_size")  # as in vLLM's, though only 1 will do
    _add_vllm_flags(parser, prefix="")


def add_keyword_flag(parser: argparse.ArgumentParser, name: str) -> None:
    """One keyword of `LLM()`, under its own name. Its default reads as None."""
    setting = settings_of(*ALL_GROUPS)[name]
    form = _form(setting)
    if "action" not in form:
        form["type"] = functools.partial(_read_flag, setting)
    flags = (flag_of(name), *setting.declaration.aliases)
    parser.add_argument(*flags, dest=name, help=_help(setting), **form)


def read_keyword_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `LLM()` that have a value in a namespace."""
    known = settings_of(*ENGINE_GROUPS).keys() | VLLM_FLAGS.keys() | {"data_parallel_size"}
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {name: value for name, value in given.items() if name in known}


def _read_flag(setting: Setting, text: str) -> Any:
    try:
        return setting.read(Given(text, COMMAND_LINE))
    except SettingsError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def has_flag(args: argparse.Namespace, name: str) -> bool:
    """Whether the command line has this setting as a flag."""
    return hasattr(args, _PREFIX + name)


def read_engine_settings(args: argparse.Namespace) -> EngineSettings:
    return EngineSettings.from_given(_read_one_model(args))


def read_serve_settings(args: argparse.Namespace) -> ServeSettings:
    return merge_layers(*_read_layers(args))


def _read_one_model(args: argparse.Namespace) -> dict[str, Given]:
    flags, shared, entries = _read_layers(args)
    if len(entries) > 1:
        raise SettingsError(
            f"{args.config} lists {len(entries)} models and this command runs one. "
            "Name it on the command line."
        )
    return shared | entries[0] | flags


def _read_layers(
    args: argparse.Namespace,
) -> tuple[dict[str, Given], dict[str, Given], list[dict[str, Given]]]:
    """Returns the flags, the file's top level, and what was given for each model alone."""
    flags = {
        key.removeprefix(_PREFIX): Given(value, COMMAND_LINE)
        for key, value in vars(args).items()
        if key.startswith(_PREFIX)
    }
    shared: dict[str, Given] = {}
    entries: list[dict[str, Given]] = []
    if args.config is not None:
        from ebbtide.config.parsing.file import read_config_file  # importing YAML takes 20 ms

        file = read_config_file(args.config, known=[*settings_of(*ALL_GROUPS), *VLLM_FLAGS])
        shared, entries = file.settings, file.models
        for entry in entries:
            refuse_process_settings(entry)

    names = [args.models] if isinstance(args.models, str) else list(args.models or ())
    if "model" in flags:
        name = flags.pop("model").value
        if names and names != [name]:
            raise SettingsError(f"the model is given twice: {names[0]!r} and --model {name!r}")
        names = [name]
    if not (names or entries or "model" in shared):
        if args.default_model:
            names = [args.default_model]
        else:
            _check_no_list_took_the_model(flags)
    if names:
        entries = [entry for name in names for entry in _entries_named(name, entries)]
    if len(entries) > MAX_MODELS:
        raise SettingsError(f"{len(entries):,} models are given; the limit is {MAX_MODELS}")
    return flags, shared, entries or [{}]


def _check_no_list_took_the_model(flags: Mapping[str, Given]) -> None:
    for name, item in flags.items():
        if isinstance(item.value, list) and len(item.value) > 1:
            raise SettingsError(
                f"no model given: {flag_of(name)} takes a list, so name the model before it"
            )


def _entries_named(name: str, entries: list[dict[str, Given]]) -> list[dict[str, Given]]:
    """A model on the command line takes the settings that the file has for it, if there are any."""
    matching = [entry for entry in entries if entry["model"].value == name]
    return matching or [{"model": Given(name, COMMAND_LINE)}]


def _add_settings(parser: argparse.ArgumentParser, shown: tuple[type[Any], ...]) -> None:
    parser.add_argument(
        "--config", metavar="FILE.yaml", help="settings from a file; flags override them"
    )
    taken = parser._option_string_actions  # a command's own flags come first
    for group in ALL_GROUPS:
        section = parser.add_argument_group(title_of(group).lower())
        for name, setting in settings_of(group).items():
            if flag_of(name) not in taken or group in shown:
                section.add_argument(
                    flag_of(name),
                    *(alias for alias in setting.declaration.aliases if alias not in taken),
                    dest=_PREFIX + name,
                    default=argparse.SUPPRESS,
                    help=_help(setting) if group in shown else argparse.SUPPRESS,
                    **_form(setting),
                )
    _add_vllm_flags(parser, _PREFIX)


def _add_vllm_flags(parser: argparse.ArgumentParser, prefix: str) -> None:
    taken = parser._option_string_actions
    forms: dict[str, dict[str, Any]] = {
        "switch": {"action": argparse.BooleanOptionalAction},
        "list": {"nargs": "+"},
        "value": {},
    }
    for name, flag in VLLM_FLAGS.items():
        if flag_of(name) not in taken:
            parser.add_argument(
                flag_of(name),
                *(short for short in SHORT_FLAGS.get(name, ()) if short not in taken),
                dest=prefix + name,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
                **forms[flag.takes],
            )


def title_of(group: type[Any]) -> str:
    """ "Cache" for `CacheSettings`."""
    return group.__name__.removesuffix("Settings").replace("Cpu", "CPU")


def placeholder(setting: Setting) -> str:
    """What stands for a setting's value in the help."""
    if setting.declaration.parse is parse_bytes:
        return "BYTES"
    kind, *others = alternatives(setting.annotation)
    if get_origin(kind) is Literal and not others:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if get_origin(kind) in (dict, Mapping):
        return "JSON"
    return "VALUE" if others else {int: "N", float: "X"}.get(kind, "TEXT")


def _form(setting: Setting) -> dict[str, Any]:
    kinds = alternatives(setting.annotation)
    if kinds == (bool,):
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kinds[0]) in (tuple, list):
        return {"action": "extend", "nargs": "+", "metavar": placeholder(setting)}
    return {"metavar": placeholder(setting)}


def shown_default(setting: Setting) -> str:
    """A setting's default as a user would type it; empty where its help says what happens."""
    default = setting.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return " ".join(map(str, default))
    if setting.declaration.parse is parse_bytes and default and default % 2**20 == 0:
        return f"{default >> 20}MiB"
    return "" if default is None else str(default).removesuffix(".0")


def _help(setting: Setting) -> str:
    default = shown_default(setting)
    text = setting.declaration.help + (f" Default: {default}." if default else "")
    return text.replace("%", "%%")

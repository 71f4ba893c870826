"""`ebbtide config`: shows the settings that `ebbtide serve` would run with, or what has changed."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from ebbtide.cli.dry_run import dry_run_server
from ebbtide.config.choices import with_values
from ebbtide.config.display import writing
from ebbtide.config.display.diff import Difference, differences
from ebbtide.config.display.effective import Effective, effective_settings
from ebbtide.config.parsing.arguments import (
    add_serve_arguments,
    given_flags,
    read_server_of_any_models,
)
from ebbtide.io.logs import one_line
from ebbtide.types.errors import SettingsError

DIFFERENT = 1
_DIFF_FORMAT_VERSION = 1
_WRITERS = {"text": writing.as_text, "json": writing.as_json, "yaml": writing.as_yaml}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=_WRITERS,
        default="text",
        help="--config reads json and yaml back (default: text)",
    )
    parser.add_argument(
        "--diff",
        metavar="FILE",
        help="list what differs from a config file or a benchmark's result, whose model is the "
        f"default; the exit status is {DIFFERENT} if anything does",
    )
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.diff is None:
        print(_WRITERS[args.format](_effective(args)), end="")
        return 0
    if args.format == "yaml":
        raise SettingsError("--diff is written as text or json, not yaml.")
    from ebbtide.bench.report.saved_settings import read_saved_settings

    saved = read_saved_settings(args.diff)
    if not (args.models or args.config or "model" in given_flags(args)):
        args.models = saved.model_ids
    args.default_model = next(iter(saved.model_ids), None)
    today = _effective(args)
    found = differences(saved, today)
    if args.format == "json":
        listed = [each._replace(setting=writing.key_of(each.setting))._asdict() for each in found]
        print(json.dumps({"version": _DIFF_FORMAT_VERSION, "differences": listed}, indent=2))
    else:
        print(_diff_text(found, args.diff, names_models=len(today.models) > 1))
    return DIFFERENT if found else 0


def _effective(args: argparse.Namespace) -> Effective:
    settings = read_server_of_any_models(args)
    if not settings.models:  # each that comes on demand will derive values of its own
        unnamed = with_values(settings.process, {"model": ""})
        return effective_settings(dataclasses.replace(settings, models=(unnamed,)), [{}])
    resolution, replicas_here = dry_run_server(settings)
    limits = resolution.plan.limit_choices(settings.models[0].budget, replicas_here)
    return effective_settings(settings, [each | limits for each in resolution.choices])


def _diff_text(found: Sequence[Difference], path: str, names_models: bool) -> str:
    if not found:
        return f"The settings in {one_line(path)} are the same as today's."
    table = [("setting", "saved", "today", "today's source")]
    for each in found:
        whose = f" ({each.model})" if names_models and each.model else ""
        label = one_line(writing.key_of(each.setting) + whose)
        origin = one_line(f"{each.source}: {each.reason}")
        table.append((label, writing.shown(each.saved), writing.shown(each.today), origin))
    widths = [min(max(map(len, column)), 40) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)

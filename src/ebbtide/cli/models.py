"""`ebbtide models`: lists the models on disk, and says of each whether it runs and fits here."""

import argparse
import json
import shutil
import sys
import textwrap
from typing import NamedTuple, NoReturn

from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.arguments import add_setting_flags, read_serve_settings
from ebbtide.engine_core.resolution import dry_run
from ebbtide.io.logs import one_line, without_notices
from ebbtide.serving.catalog import read_offer, settings_for, stored_models
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.types.sizes import format_bytes
from ebbtide.weights import ollama
from ebbtide.weights.catalog import StoredModel, format_of

FORMAT_VERSION = 1
_TASKS = {"score": "rerank", "token_embed": "embed", "token_classify": "classify"}


class Listed(NamedTuple):
    name: str
    path: str
    bytes: int
    task: str | None = None
    format: str | None = None
    runs: bool = False
    fits: bool | None = None
    context: int | None = None  # as much of it as fits
    reason: str | None = None  # why it does not run, or does not fit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "where to look (default: the hub's cache, and Ollama's store)"
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help=where)
    parser.add_argument("--format", type=str.lower, choices=("text", "json"), default="text")
    add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    served = read_serve_settings(args, needs_model=False)
    folders = [*args.folders, *served.server.models_dir]
    with_hub_cache = served.server.cached_models or not folders
    folders = folders or list(map(str, ollama.stores()))
    with without_notices():
        found = stored_models(folders, with_hub_cache, served, on_error=_refuse)
        listed = [_tried(stored, served) for stored in found]
    if args.format == "json":
        models = [each._asdict() for each in listed]
        print(json.dumps({"version": FORMAT_VERSION, "models": models}, indent=2))
    elif listed:
        print(*_table(listed), sep="\n")
    else:
        print("No model was found. `ebbtide serve OWNER/NAME` downloads one.", file=sys.stderr)
    return 0


def _refuse(error: EbbtideError) -> NoReturn:
    raise error


def _tried(stored: StoredModel, served: ServeSettings) -> Listed:
    """As the only model of a server."""
    offer, files = read_offer(stored, served)
    listed = Listed(stored.name, str(stored.path), stored.num_bytes, reason=offer.fault)
    if files is None:
        return listed
    task = _TASKS.get(offer.tasks[0], offer.tasks[0]) + (", images" if offer.takes_images else "")
    listed = listed._replace(task=task)
    try:
        listed = listed._replace(format=format_of(stored, files))
        [settings] = dry_run(
            [settings_for(stored, served, offline=True)], with_weights=True
        ).settings
    except SettingsError as error:
        return listed._replace(runs=True, fits=False, reason=str(error))
    except (EbbtideError, OSError) as error:
        return listed._replace(reason=str(error))
    return listed._replace(runs=True, fits=True, context=settings.model.max_model_len)


def _table(listed: list[Listed]) -> list[str]:
    rows = [("model", "size", "task", "format", "here")]
    for each in listed:
        verdict = "does not fit" if each.runs else "does not run"
        if each.fits:
            verdict = f"fits, context {each.context:,}"
        size = format_bytes(each.bytes)
        rows.append((one_line(each.name), size, each.task or "-", each.format or "-", verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "{{:{}}}  {{:>{}}}  {{:{}}}  {{:{}}}  {{}}".format(*widths)
    lines = [layout.format(*row) for row in rows]
    columns = shutil.get_terminal_size((100, 0)).columns
    for each in listed:
        if each.reason is not None:
            text = one_line(f"{each.name}: {each.reason}")
            lines += ["", *textwrap.wrap(text, columns, break_on_hyphens=False)]
    return lines

"""Finds the command that the words name, runs it, and reports what went wrong in one line.

A command is a module with `add_arguments(parser)` and `run(args)`. Only the one that runs is
imported.
"""

import importlib
import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ebbtide.config.parsing.flag_parser import FlagParser, suggestion
from ebbtide.io.logs import configure_logging, one_line
from ebbtide.io.redaction import redacted, refuse_joined_secrets, without_secret_words
from ebbtide.types.errors import EbbtideError, SettingsError

FAILED = 1
WRONG_USAGE = 2
BROKEN_PIPE = 141  # 128 + SIGPIPE, as a shell reports it


class Command(NamedTuple):
    summary: str
    module: str
    log_level: str = "INFO"


class Menu(NamedTuple):
    summary: str
    commands: Mapping[str, "Command | Menu"]


BENCHMARKS = Menu(
    "Measure speed, memory and quality.",
    {
        "limits": Command(
            "Measure this machine's memory bandwidth and arithmetic rate.",
            "ebbtide.bench.offline.limits",
        ),
        "kernels": Command("Time each kernel.", "ebbtide.bench.offline.kernels"),
        "scaling": Command(
            "Time a step by number of threads, and simulate more than there are cores.",
            "ebbtide.bench.offline.scaling",
        ),
        "throughput": Command(
            "Measure tokens a second over a set of prompts.", "ebbtide.bench.offline.throughput"
        ),
        "latency": Command("Time one batch from start to end.", "ebbtide.bench.offline.latency"),
        "quality": Command(
            "Compare a number format with 16 bits: perplexity, KL divergence, best token.",
            "ebbtide.bench.offline.quality",
        ),
        "serve": Command(
            "Load an OpenAI-compatible server and time it.", "ebbtide.bench.serve.command"
        ),
        "scheduler": Command(
            "Time the scheduler and block manager, without a model.",
            "ebbtide.bench.offline.scheduler",
        ),
        "memory": Command(
            "Replay bursts and plot resident memory against load.", "ebbtide.bench.serve.memory"
        ),
        "compare": Command(
            "Compare two saved results, and fail on a regression.", "ebbtide.bench.report.command"
        ),
    },
)
PROGRAM = Menu(
    "An LLM inference and serving engine to use in place of vLLM.",
    {
        "serve": Command("Serve one or more models over OpenAI's protocol.", "ebbtide.cli.serve"),
        "chat": Command(
            "Talk with a model, or a server, in the terminal.",
            "ebbtide.cli.chat.command",
            "WARNING",
        ),
        "generate": Command("Continue a prompt.", "ebbtide.cli.generate", "WARNING"),
        "models": Command(
            "List the models on disk, and whether each runs and fits here.",
            "ebbtide.cli.models",
            "WARNING",
        ),
        "run-batch": Command(
            "Answer a file of requests in OpenAI's batch format.", "ebbtide.cli.run_batch"
        ),
        "plan": Command(
            "Show how memory would be spent, without downloading weights.", "ebbtide.cli.plan"
        ),
        "config": Command(
            "Show every setting with its source and reason, or what differs from a file.",
            "ebbtide.cli.config",
            "WARNING",
        ),
        "tune": Command(
            "Find the best settings for a workload, by running it.",
            "ebbtide.bench.tune.command",
            "WARNING",
        ),
        "top": Command("Watch a server's memory, queues and throughput.", "ebbtide.cli.top"),
        "bench": BENCHMARKS,
    },
)
_OLLAMA_COMMANDS = {
    "run": "Use `ebbtide chat MODEL`.",
    "pull": "A hub model is downloaded when `ebbtide chat` or `ebbtide serve` first names it.",
    "list": "Use `ebbtide models`.",
    "ls": "Use `ebbtide models`.",
    "ps": "Use `ebbtide top`.",
    "show": "Use `ebbtide plan MODEL` or `ebbtide config MODEL`.",
}


def run_command(words: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may not have a model's characters
    try:
        try:
            return _run_from_menu(PROGRAM, "ebbtide", words)
        finally:
            print(end="", flush=True)  # a full disk or a closed pipe must show here, not at exit
    except BrokenPipeError:
        _drop_unwritten_output()
        return BROKEN_PIPE
    except EbbtideError as error:
        _report(str(error))
        return WRONG_USAGE if isinstance(error, SettingsError) else FAILED
    except OSError as error:
        _drop_unwritten_output()
        _report(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return FAILED
    except MemoryError:
        _report("out of memory. Free some, or lower --memory-limit or --max-model-len.")
        return FAILED


def _run_from_menu(menu: Menu, program: str, words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_help(menu, program))
        return 0
    name, *rest = words
    if name in ("-v", "--version"):
        from ebbtide.version import __version__

        print(f"ebbtide {__version__}")
        return 0
    command = menu.commands.get(name)
    if menu is PROGRAM and name in _OLLAMA_COMMANDS:
        raise SettingsError(f"{name} is Ollama's command. {_OLLAMA_COMMANDS[name]}")
    if command is None:
        hint = suggestion(name, menu.commands) or f"; choose from {', '.join(menu.commands)}"
        raise SettingsError(f"unknown command {name[:80]!r}{hint}")
    if isinstance(command, Menu):
        return _run_from_menu(command, f"{program} {name}", rest)

    configure_logging(command.log_level)
    module = importlib.import_module(command.module)
    parser = FlagParser(prog=f"{program} {name}", description=command.summary)
    module.add_arguments(parser)
    refuse_joined_secrets(rest)
    try:
        args = parser.parse_command_line(rest)
    except SettingsError as error:
        raise SettingsError(without_secret_words(str(error), rest)) from None
    status: int = module.run(args)
    return status


def _help(menu: Menu, program: str) -> str:
    commands = [f"  {name:<12}{command.summary}" for name, command in menu.commands.items()]
    return "\n".join(
        [
            f"usage: {program} COMMAND [flags]\n",
            f"{menu.summary}\n",
            "commands:",
            *commands,
            f"\n`{program} COMMAND --help` lists its flags. `ebbtide --version` gives the release.",
        ]
    )


def _report(message: str) -> None:
    print(f"ebbtide: error: {one_line(' '.join(redacted(message).splitlines()))}", file=sys.stderr)


def _drop_unwritten_output() -> None:
    """Python flushes standard output at exit, and would report the same failure again."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

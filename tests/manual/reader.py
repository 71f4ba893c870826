"""Follows a page's examples as its reader would, in this process wherever that will do."""

import contextlib
import gc
import importlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from ebbtide import LLM, SamplingParams
from ebbtide.cli.commands import PROGRAM, Menu, run_command
from ebbtide.config.parsing.flag_parser import FlagParser
from tests.checkpoints import SMOL_360M
from tests.config.command_line import serve_settings
from tests.manual.pages import as_ebbtide_command, commands_of
from tests.server.servers import PATIENCE, Server

_ADDRESS = re.compile(r"\b(localhost|127\.0\.0\.1):\d+")
_CLIENTS = ("top", "bench serve")  # these call port 8000 unless they are told another
# Flags that go after an example's own, so that it ends within a second.
_SHORTENED = {
    "top": "--once --interval 0.1",
    "bench serve": "--num-prompts 2 --random-output-len 4",
    "bench throughput": "--num-prompts 2",
    "bench latency": "--num-iters 1 --num-iters-warmup 1",
    "bench scheduler": "--num-iters 1 --batch-size 4",
    "bench kernels": "--repeats 1",
    "bench scaling": "--repeats 1 --num-threads 1 64",
}
# What would change this machine, or reach beyond it.
_NEEDS_A_MARK = re.compile(
    r"(?m)^(pip|uv|make|git|docker|sudo|systemctl|serve) |://(?!localhost|127\.0\.0\.1)"
    r"|ebbtide\.cluster|\bray\b|-dp |data.parallel"
)
_SHOWN_ONLY = ("text", "json", "toml", "ini")


def find_command(words):
    """The name of the command that the words begin with, its parser, and the other words."""
    command, depth = PROGRAM, 0
    while isinstance(command, Menu):
        command, depth = command.commands[words[depth]], depth + 1
    parser = FlagParser()
    importlib.import_module(command.module).add_arguments(parser)
    return " ".join(words[:depth]), parser, words[depth:]


class Servers:
    """Pages that start the same server share it. It listens on a free port of the loopback."""

    def __init__(self):
        self._running = {}
        self._stack = contextlib.ExitStack()

    def started_with(self, words):
        if words not in self._running:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            server = Server(folder, *words, "--host", "127.0.0.1", "--port", 0)
            self._running[words] = self._stack.enter_context(server).ready()
        return self._running[words]

    def close(self):
        self._stack.close()


class Reader:
    def __init__(self, servers):
        self._servers = servers
        self._server_words = (SMOL_360M,)  # of the page's last `serve`, or else this
        self._names = {"__name__": "__main__"}  # a page's Python blocks are one program
        self._printed = ""

    def follow(self, block):
        if block.mark.startswith("not run: "):
            self._only_parse(block)
        elif block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(block.text)
        elif block.mark == "output":
            assert block.text == self._printed, f"it printed:\n{self._printed}"
        elif block.mark:
            raise AssertionError(f"{block.mark!r} is no mark that CONTRIBUTING.md knows")
        elif block.language in _SHOWN_ONLY:
            pass
        elif found := _NEEDS_A_MARK.search(block.text):
            raise AssertionError(f"it has {found[0]!r}, so mark it as not run")
        elif block.language == "sh":
            self._printed = "".join(map(self._run, commands_of(block)))
        elif block.language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(self._readdressed(block.text), block.place, "exec"), self._names)
            self._printed = printed.getvalue()
        elif block.language == "yaml":
            Path("example.yaml").write_text(block.text)
            self._serve(["--config", "example.yaml"])
        else:
            raise AssertionError("name its language, or mark it as not run")

    def close(self):
        has_run_python = "__builtins__" in self._names
        self._names.clear()
        if has_run_python:
            gc.collect()  # which ends its LLMs

    def _only_parse(self, block):
        for command in commands_of(block) if block.language == "sh" else ():
            if own := as_ebbtide_command(command):
                _, parser, words = find_command(own[1])
                parser.parse_command_line(words)

    def _run(self, command):
        own = as_ebbtide_command(command := self._readdressed(command))
        if own is None:
            return _run_in_bash(command)
        variables, words = own
        name, _, rest = find_command(words)
        if name in _CLIENTS and "--base-url" not in words:
            words += ["--port", str(self._server().port)]
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Name a fruit.\n"))),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            if name == "serve":
                self._serve(rest)
            else:
                assert run_command(words + _SHORTENED.get(name, "").split()) == 0, command
        return printed.getvalue()

    def _serve(self, words):
        """A server takes seconds to start, so that waits until an example calls it."""
        self._server_words = tuple(words)
        for settings in serve_settings(shlex.join(words)).models:
            with LLM.from_settings(settings) as llm:
                if "generate" in llm.supported_tasks:
                    [output] = llm.generate([5], SamplingParams(max_tokens=1), use_tqdm=False)
                    assert output.outputs[0].token_ids
                else:
                    assert llm.encode([5], use_tqdm=False)[0].outputs.data.size

    def _server(self):
        return self._servers.started_with(self._server_words)

    def _readdressed(self, text):
        return _ADDRESS.sub(lambda _: f"127.0.0.1:{self._server().port}", text)


def _run_in_bash(command):
    assert not re.search(r"ebbtide (bench )?(serve|top)", command), "its port cannot be changed"
    strict_curl = 'curl() { command curl --silent --fail-with-body --noproxy "*" "$@"; }\n'
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", strict_curl + command],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout

"""What users type: config files, command lines and sizes. Settings are read, and nothing is run."""

import contextlib
import io
import os

import msgspec

from ebbtide.config.engine import EngineSettings
from ebbtide.config.parsing import arguments
from ebbtide.config.parsing.flag_parser import FlagParser
from ebbtide.config.parsing.values import parse_bool, parse_bytes, parse_float, parse_int
from ebbtide.types.errors import SettingsError
from fuzz.target import Target, as_object, as_seeds

_SOURCES = ["config/**/*.py"]
_FILES = (
    """version: 1
port: 8000
memory-limit: 3GiB
no-enable-prefix-caching: yes
api-key: [one, two]
models:
  - &first
    model: a/b
    served-model-name: [large, default]
    override-generation-config: {temperature: .3, top_k: 1_0}
  - <<: *first
    served-model-name: small
    max-model-len: 2K
  - c/d
""",
    "\ufeffmodel: a/b\r\nhf-overrides:\r\n  rope_scaling: {factor: 1e1, x: [!!int 1, ~, true]}\r\n"
    "speculative-config: {method: ngram, num_speculative_tokens: 4}\r\nenforce-eager:\ton\r\n",
)
_COMMAND_LINES = (
    "a/b --max-model-len 4K --memory_limit=1.5GB --no-enable-prefix-caching -q int8 --seed -1",
    "--model a/b -tp 1 --multi-step-stream-outputs=False --gpu-memory-utilization 0.9 -O3",
    'a b --api-key x y --allowed-origins ["*"] --hf-overrides.a.b+ 1,2 --device cuda:1',
    'a -sc {"model":"b","adaptive":false} --structured-outputs-config.backend auto',
    "a --speculative-model [ngram] --num-speculative-tokens 3 --swap-space 1 --port 0",
)


@contextlib.contextmanager
def config_file(folder):
    def parse(data):
        (folder / "config.yaml").write_bytes(data)
        read(["--config", str(folder / "config.yaml")])

    read = _reader()
    seeds = [*(text.encode() for text in _FILES), _FILES[0].encode("utf-16")]
    yield Target(parse, seeds, _SOURCES)


@contextlib.contextmanager
def flags(folder):
    """Words between spaces are a command line, and a JSON object is the keywords of `LLM()`."""

    def parse(data):
        if data.startswith(b"{"):
            _send(EngineSettings.from_keywords(**as_object(data)))
            return
        words = os.fsdecode(data.replace(b"\0", b"")).split(" ")  # no argument can hold a NUL
        if not any(word.startswith("--config") for word in words):  # it could name any file
            read(words)

    read = _reader()
    keywords = {"model": "a/b", "max_model_len": 8, "memory_limit": 0.5, "dtype": "auto"}
    keywords |= {"speculative_config": {"method": "ngram"}, "served_model_name": ["a"]}
    yield Target(
        parse, [*(line.encode() for line in _COMMAND_LINES), *as_seeds(keywords)], _SOURCES
    )


@contextlib.contextmanager
def sizes(folder):
    def parse(data):
        text = os.fsdecode(data)
        values = []
        for parser in (parse_bool, parse_bytes, parse_float, parse_int):
            try:
                values.append(parser(text))
            except ValueError as problem:
                if not str(problem).startswith("must be "):  # the setting's name goes before it
                    raise
        if not values:
            raise SettingsError("no parser takes it")

    yield Target(
        parse, [b"8K", b"25.6k", b"1_500 MiB", b"1.5e1GB", b"yes"], ["config/parsing/values.py"]
    )


def _reader():
    parser = FlagParser(prog="ebbtide serve")
    arguments.add_serve_arguments(parser)

    def read(words):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                namespace = parser.parse_command_line(words)
        except SystemExit as leaving:
            if leaving.code:
                raise
            return  # after --help
        for settings in arguments.read_serve_settings(namespace).models:
            _send(settings)

    return read


def _send(settings):
    """Whatever is accepted must reach the engine's process, and /server_info."""
    wire = msgspec.msgpack.encode(settings)
    msgspec.msgpack.decode(wire, type=EngineSettings).speculation.chosen()
    msgspec.json.encode(settings.public())

"""Picks the format of a model's tool calls."""

from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.hermes import Hermes
from ebbtide.chat.tool_parsers.llama3 import Llama3
from ebbtide.chat.tool_parsers.mistral import MistralArray, MistralNamed
from ebbtide.chat.tool_parsers.pythonic import Lfm2, Pythonic
from ebbtide.chat.tool_parsers.qwen_xml import QwenXml
from ebbtide.chat.tool_parsers.smollm2 import SmolLM2

# For a model with no format of its own, which is told how to write it or held to it by a grammar.
COMMON_FORMAT = Hermes()
_QWEN_XML = (QwenXml(has_python_words=True), QwenXml())

# By the values of `tool_call_parser`. Both here and within a value, the narrower comes first.
_FORMATS: dict[str, tuple[ToolParser, ...]] = {
    "smollm2": (SmolLM2(),),
    "hermes": (COMMON_FORMAT,),
    "qwen3_json": (COMMON_FORMAT,),
    "granite4": (COMMON_FORMAT,),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "lfm2": (Lfm2(),),
    "pythonic": (Lfm2(), Pythonic()),
    "llama4_pythonic": (Pythonic(),),
    "mistral": (MistralNamed(), MistralArray()),
    "llama3_json": (Llama3(),),
    "llama4_json": (Llama3(),),
}


def choose_format(parser: str, template: str) -> ToolParser | None:
    """`parser` is the setting. None if it is "auto" and the template shows no known format."""
    if parser == "auto":
        candidates, fallback = sum(_FORMATS.values(), ()), None
    else:
        candidates, fallback = _FORMATS[parser], _FORMATS[parser][-1]
    return next((each for each in candidates if each.is_taught_by(template)), fallback)

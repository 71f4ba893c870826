"""Picks the format of a model's tool calls."""

from collections.abc import Collection

from ebbtide.chat.channels.base import ChannelFormat
from ebbtide.chat.channels.harmony import Harmony
from ebbtide.chat.channels.muse import MuseGlimmer
from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.deepseek import DeepSeekV3, DeepSeekV31
from ebbtide.chat.tool_parsers.gemma4 import Gemma4
from ebbtide.chat.tool_parsers.glm import Glm
from ebbtide.chat.tool_parsers.granite import Granite
from ebbtide.chat.tool_parsers.hermes import Hermes
from ebbtide.chat.tool_parsers.llama3 import Llama3
from ebbtide.chat.tool_parsers.mistral import MistralArray, MistralNamed
from ebbtide.chat.tool_parsers.pythonic import Lfm2, Pythonic
from ebbtide.chat.tool_parsers.qwen_xml import QwenXml
from ebbtide.chat.tool_parsers.smollm2 import SmolLM2

# For a model with no format of its own, which is told how to write it or held to it by a grammar.
COMMON_FORMAT = Hermes()
_QWEN_XML = (QwenXml(has_python_words=True), QwenXml())
_GLM_45, _GLM_47 = Glm(gap="\n"), Glm()
# By the values of `reasoning_parser`.
_CHANNELS: dict[str, ChannelFormat] = {"openai_gptoss": Harmony(), "muse_glimmer": MuseGlimmer()}

# By the values of `tool_call_parser`. Both here and within a value, the narrower comes first.
_FORMATS: dict[str, tuple[ToolParser, ...]] = {
    "muse_glimmer": (_CHANNELS["muse_glimmer"],),
    "openai": (_CHANNELS["openai_gptoss"],),
    "gemma4": (Gemma4(),),
    "glm45": (_GLM_47, _GLM_45),
    "glm47": (_GLM_45, _GLM_47),
    "deepseek_v3": (DeepSeekV3(),),
    "deepseek_v31": (DeepSeekV31(),),
    "smollm2": (SmolLM2(),),
    "hermes": (COMMON_FORMAT,),
    "qwen3_json": (COMMON_FORMAT,),
    "granite4": (COMMON_FORMAT,),
    "granite": (Granite(),),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "lfm2": (Lfm2(),),
    "pythonic": (Lfm2(), Pythonic()),
    "llama4_pythonic": (Pythonic(),),
    "mistral": (MistralNamed(), MistralArray()),
    "llama3_json": (Llama3(),),
    "llama4_json": (Llama3(),),
}


def choose_format(
    parser: str, template: str, added_tokens: Collection[str] = ()
) -> ToolParser | None:
    """`parser` is the setting. None if it is "auto" and the template shows no known format."""
    if parser == "auto":
        known = (each for each in sum(_FORMATS.values(), ()) if each.is_known_to(added_tokens))
        candidates, fallback = tuple(known), None
    else:
        candidates, fallback = _FORMATS[parser], _FORMATS[parser][-1]
    return next((each for each in candidates if each.is_taught_by(template)), fallback)


def choose_channels(
    reasoning_parser: str, tool_parser: ToolParser | None, template: str
) -> ChannelFormat | None:
    """Either setting may ask for them, since thoughts and calls are both messages."""
    if isinstance(tool_parser, ChannelFormat):
        return tool_parser
    if reasoning_parser in ("auto", "none"):
        return next((each for each in _CHANNELS.values() if each.is_taught_by(template)), None)
    return _CHANNELS.get(reasoning_parser)


def format_with_ends(template: str) -> ToolParser | None:
    """The template's format, if that knows its end tokens. It is found without running Jinja."""
    candidates = (each for each in sum(_FORMATS.values(), ()) if each.turn_ends)
    return next((each for each in candidates if each.is_taught_by(template)), None)

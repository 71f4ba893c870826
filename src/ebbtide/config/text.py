"""Settings of the tokenizer, the chat template and what a request may ask for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import Given, settings_of
from ebbtide.config.structured import (
    StructuredOutputsConfig,
    parse_backend,
    parse_config,
)


@dataclass(frozen=True)
class TextSettings:
    tokenizer: str | None = setting(
        None, "Hub id or folder of the tokenizer, if it is not the model's own."
    )
    tokenizer_revision: str | None = setting(
        None, "Branch, tag or commit of the tokenizer on the hub."
    )
    skip_tokenizer_init: bool = setting(
        False, "Load no tokenizer: prompts are token ids, and outputs have no text."
    )
    chat_template: str | None = setting(
        None, "Jinja chat template to use in place of the model's: a file, or the text itself."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "Variables for the chat template, as JSON. A request's own override them."
    )
    enable_auto_tool_choice: bool = setting(
        True, "Let the model decide whether to call a tool; if off, `tool_choice` auto is refused."
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        False, "Leave the tools out of the prompt when `tool_choice` is none."
    )
    tool_call_parser: Literal[
        "auto",
        "hermes",
        "qwen3_json",
        "granite4",
        "qwen3_coder",
        "qwen3_xml",
        "pythonic",
        "lfm2",
        "llama4_pythonic",
        "llama3_json",
        "llama4_json",
        "mistral",
        "smollm2",
        "gemma4",
        "openai",
        "glm45",
        "glm47",
        "deepseek_v3",
        "deepseek_v31",
        "muse_glimmer",
        "granite",
    ] = setting("auto", "The format of the model's tool calls; auto goes by the chat template.")
    reasoning_parser: Literal[
        "auto",
        "none",
        "qwen3",
        "deepseek_r1",
        "nemotron_v3",
        "nano_v3",
        "super_v3",
        "granite_thinking_parser",
        "mistral",
        "gemma4",
        "openai_gptoss",
        "glm45",
        "glm47",
        "deepseek_v3",
        "muse_glimmer",
        "granite",
    ] = setting("auto", "The markers of the model's thinking; auto goes by the chat template.")
    structured_outputs_config: Mapping[str, Any] | None = setting(
        None,
        "Options for all structured output, as JSON: `disable_any_whitespace`, "
        "`disable_additional_properties`, `enable_in_reasoning`, `reasoning_parser`, `backend`.",
        parse=parse_config,
    )
    guided_decoding_backend: str = setting(
        "guidance",
        "vLLM's choice of a library. It is always llguidance; another name gets a notice.",
        parse=parse_backend,
    )
    max_logprobs: int = setting(
        20, "Most tokens that a request may have listed at each position; -1 is all.", minimum=-1
    )

    def __post_init__(self) -> None:
        parser = (self.structured_outputs_config or {}).get("reasoning_parser")
        if parser and self.reasoning_parser == "auto":
            given = Given(parser, "structured_outputs_config")
            checked = given.read(settings_of(TextSettings)["reasoning_parser"])
            object.__setattr__(self, "reasoning_parser", checked)

    @property
    def structured_outputs(self) -> StructuredOutputsConfig:
        given = self.structured_outputs_config or {}
        names = given.keys() & StructuredOutputsConfig._fields
        return StructuredOutputsConfig(**{name: given[name] for name in names})

    def most_logprobs(self, vocab_size: int) -> int:
        return vocab_size if self.max_logprobs == -1 else self.max_logprobs

"""The shapes of request bodies. Blocks of content are checked in `conversation`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ebbtide.server.decoding import Body, Bytes, convert_fields, decode_fields
from ebbtide.server.notices import warn_of_unknown_field
from ebbtide.types.errors import InvalidRequestError

Content = str | list[dict[str, Any]]

_REFUSED = ("container", "mcp_servers", "thread", "resumption", "compaction")
_WITHOUT_EFFECT = frozenset(
    {
        *("metadata", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"),
        "cache_control",  # it marks the end of the prompt, which is always cached
        "context_management",  # a reply lists the edits that were made, and none are
        *("max_tokens", "stream", "temperature"),  # in a request to count tokens
    }
)


class InputTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_anthropics(self) -> bool:
        """Whether Anthropic defines it, so that the request does not describe it."""
        return self.type not in (None, "custom")


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    """Its `budget_tokens` is a hint that no template takes."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class EffortConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    # Only a system message has these, and may then have no content.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: EffortConfig | None = None


class CountTokensRequest(Struct, kw_only=True):
    messages: Annotated[
        list[InputMessage], Meta(examples=[[{"role": "user", "content": "Name a fruit."}]])
    ]
    model: str | None = None
    system: Content | None = None
    tools: list[InputTool] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    priority: int | None = None
    cache_salt: str | None = None


def decode_request(body: Bytes, shape: type[Body]) -> Body:
    fields = decode_fields(body)
    for name, value in fields.items():
        if name in _REFUSED:
            if value:
                message = f"{name} is given, but Ebbtide does not have this feature. Leave it out."
                raise InvalidRequestError(message, name)
        elif name not in shape.__struct_fields__ and name not in _WITHOUT_EFFECT:
            warn_of_unknown_field(name, shape.__struct_fields__)
    return convert_fields(fields, shape)

"""The shape of a request for a response. None is always "not given"."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ebbtide.server.decoding import convert_fields
from ebbtide.server.openai.other_fields import check_other_fields
from ebbtide.server.openai.requests import ResponseFormat, SamplingFields, StructuredOutputs
from ebbtide.types.checks import refusal, shown
from ebbtide.types.errors import InvalidRequestError

Input = Annotated[
    str | list[dict[str, Any]],
    Meta(
        description="The user's text, or items: messages, reasoning, calls and their outputs.",
        examples=["Name a fruit."],
    ),
]
ResponseTools = Annotated[
    list[dict[str, Any]],
    Meta(
        description="Each has the `type` function, custom or namespace, and a `name`.",
        examples=[[{"type": "function", "name": "get_time"}]],
    ),
]

# Why each is refused, unless it is false or empty.
_REFUSED = {
    "background": "a response runs only while its client waits",
    "conversation": "this server keeps no conversations, only responses for previous_response_id",
    "prompt": "this server keeps no prompts",
    "context_management": "this server does not compact a history",
    "prompt_logprobs": "a response has no place for them",
    "messages": "a response takes them as input",
    "response_format": "a response takes it as text.format",
    "reasoning_effort": "a response takes it as reasoning.effort",
    "thinking_token_budget": "only max_output_tokens and reasoning.effort limit thinking",
}
# `max_tool_calls` counts only the calls of hosted tools.
_WITHOUT_EFFECT = ("stream_options", "max_tool_calls", "client_metadata")


class TextFormat(Struct, omit_defaults=True):
    """Only its `schema` changes anything, and that is always enforced."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponseRequest(SamplingFields, kw_only=True):
    model: str | None = None
    input: Input | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    include: list[str] | None = None
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: ResponseTools | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    # vLLM's additions.
    priority: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    @property
    def response_format(self) -> ResponseFormat:
        """Its `text.format`, as a chat would have it."""
        return ResponseFormat(self.text_format.type, schema=self.text_format.schema)


def checked_request(fields: dict[str, Any]) -> ResponseRequest:
    """`fields` holds no None."""
    for name, reason in _REFUSED.items():
        if fields.get(name):
            message = f"{name} is {shown(fields[name])}, but {reason}. Leave it out."
            raise InvalidRequestError(message, name)
    known = (*ResponseRequest.__struct_fields__, *_REFUSED, *_WITHOUT_EFFECT)
    check_other_fields(fields, known)
    request = convert_fields(fields, ResponseRequest)
    if request.n not in (None, 1):
        raise refusal("n", "1, since a response has one output", request.n)
    if request.text_format.type == "json_schema" and request.text_format.schema is None:
        raise InvalidRequestError("text.format has the type json_schema, but no schema.", "text")
    return request

"""The shapes of request bodies. None is always "not given".

Types are checked here. Ranges are checked by `serving`, which the Python API shares.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_PROMPTS = 4_096  # in one completion request
MAX_REQUEST_ID_CHARACTERS = 256

Messages = Annotated[
    list[dict[str, Any]],
    Meta(
        description="Each has a `role`, and a `content` that is text or a list of text parts.",
        examples=[[{"role": "user", "content": "Name a fruit."}]],
    ),
]
Tools = Annotated[
    list[dict[str, Any]],
    Meta(
        description="Each has a `function` with a `name`, a `description` and `parameters`.",
        examples=[[{"type": "function", "function": {"name": "get_time"}}]],
    ),
]
Schema = Annotated[
    dict[str, Any] | str,
    Meta(description="A JSON schema, or its text.", examples=[{"type": "object"}]),
]
Prompts = Annotated[
    str | list[int | str | list[int]],
    Meta(description="Text or token ids, or a list of either.", examples=["Once upon a time"]),
]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    """Its `name`, `description` and `strict` change nothing: a schema is always enforced."""

    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None  # there is only one backend, so none is fallen back to


class SamplingFields(Struct, kw_only=True):
    """The fields that go to `SamplingParams` as they are."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    model: str | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    use_beam_search: bool | None = None
    best_of: int | None = None
    length_penalty: float | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(max_length=MAX_REQUEST_ID_CHARACTERS)] | None = None
    return_token_ids: bool | None = None
    return_progress: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The names that older versions of vLLM use.
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: str | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Prompts
    suffix: str | None = None
    logprobs: int | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Tools | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


RequestShape = type[CompletionRequest] | type[ChatRequest]


class TokenizeRequest(Struct, kw_only=True):
    """Takes either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    # As in ChatRequest, and a struct takes fields from one base only. `chat_of` reads either.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Tools | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    # Some templates tell the model the schema of its answer.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None


class DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class AddModelRequest(Struct):
    """Any other key is one of the model's settings, as in a config file."""

    model: str


class NamedModel(Struct, forbid_unknown_fields=True):
    model: str


class MemoryLimitRequest(Struct, forbid_unknown_fields=True):
    memory_limit: Annotated[
        int | float | str, Meta(description="Bytes, a size such as 1500MiB, or a fraction.")
    ]

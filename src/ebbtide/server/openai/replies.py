"""The shapes of replies: OpenAI's, with vLLM's additions. A field left UNSET is not written."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: ErrorDetail


class PromptTokensDetails(Struct, gc=False):
    cached_tokens: int


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType


class PromptProgress(Struct):
    """In tokens, under llama.cpp's names."""

    index: int  # among the request's prompts
    processed: int  # cached ones included
    total: int


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class CompletionLogprobs(Struct, gc=False):
    """The first token of an echoed prompt has no score."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Struct, tag_field="object", tag="text_completion"):
    """A whole completion, or one chunk of a stream."""

    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | UnsetType = UNSET
    prompt_progress: PromptProgress | UnsetType = UNSET


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob, gc=False):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct, gc=False):
    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct, gc=False):
    name: str
    arguments: str


class MessageToolCall(Struct, gc=False, tag_field="type", tag="function"):
    id: str
    function: FunctionCall


class FunctionDelta(Struct, gc=False, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCallDelta(Struct, gc=False, kw_only=True):
    """Only a call's first has its id, type and name."""

    index: int
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionDelta


class ChatMessage(Struct, gc=False):
    role: str
    content: str | None
    refusal: None = None
    reasoning: str | UnsetType = UNSET
    tool_calls: list[MessageToolCall] | UnsetType = UNSET


class ChatChoice(Struct, gc=False):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


WholeReply = Completion | ChatCompletion


class ChatDelta(Struct, gc=False, kw_only=True):
    role: str | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ToolCallDelta] | UnsetType = UNSET


class ChatChunkChoice(Struct, gc=False):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk"):
    id: str
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: Usage | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_progress: PromptProgress | UnsetType = UNSET


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    root: str
    max_model_len: int | None  # None for one that is offered on demand, until it is first loaded
    tasks: tuple[str, ...]
    modalities: tuple[str, ...]  # of its input
    loaded: bool  # its weights are in memory now
    owned_by: str = "ebbtide"
    parent: str | None = None  # an adapter's base model


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class DeletedModel(Struct, tag_field="object", tag="model"):
    id: str
    deleted: bool = True


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Struct):
    prompt: str


class Version(Struct):
    version: str


class ServerInfo(Struct):
    """Every setting but the secret ones."""

    version: str
    server: dict[str, Any]
    models: dict[str, dict[str, Any]]


class Success(Struct):
    success: bool


class SleepState(Struct):
    is_sleeping: bool


class Profile(Struct):
    trace: str
    table: str


class MemoryLimit(Struct):
    memory_limit: int

"""What the Python API returns, in vLLM's shapes.

As there, they have no slots: scripts save them with `vars` and hang fields on them.
"""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ebbtide.logprobs import PositionLogprobs
from ebbtide.types.arrays import Float32Array

__all__ = [
    "ChatOutput",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
    "ToolCall",
]

Result = TypeVar("Result")


@dataclass
class CompletionOutput:
    """One choice of a request."""

    index: int
    text: str
    token_ids: list[int]  # with the end token, if one was drawn
    cumulative_logprob: float | None  # None unless logprobs were asked for, or this is a beam
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    # The stop string or the id from `stop_token_ids`; for "error", the cause.
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class ChatOutput(CompletionOutput):
    """A choice of a chat that may think or call tools. `text` is all that the model wrote."""

    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestMetrics:
    """When things happened to a request. A `_ts` is on `time.monotonic`, and 0 until it has."""

    arrival_time: float = 0.0  # on `time.time`
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # seconds
    num_generation_tokens: int = 0  # of all choices


class NamedAdapter(Protocol):
    """What an output shows of a `LoRARequest`."""

    lora_name: str
    lora_int_id: int
    lora_path: str


@dataclass
class RequestOutput:
    """A request's answer, or a part of it: see `RequestOutputKind`."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has no score
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    lora_request: NamedAdapter | None = None  # the one that was given


@dataclass
class BeamSearchSequence:
    """One beam. As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[PositionLogprobs]  # of the generated tokens
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


@dataclass(eq=False)
class PoolingOutput:
    data: Float32Array  # [width], or [tokens, width]; vLLM has a torch tensor here

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.tolist() == other.data.tolist()


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Result]):
    """The result for one input, or for one pair."""

    request_id: str
    outputs: Result
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` returns."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `LLM.classify` returns."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` returns."""

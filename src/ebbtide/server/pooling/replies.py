"""The shapes of replies: OpenAI's for embeddings, Jina's and Cohere's for reranking, and vLLM's."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType


class PoolingUsage(Struct, gc=False):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding", gc=False):
    index: int
    embedding: list[float] | str


class Pooling(Struct, tag_field="object", tag="pooling", gc=False):
    index: int
    data: list[float | list[float]] | str


class Classification(Struct, gc=False):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class Score(Struct, tag_field="object", tag="score", gc=False):
    index: int
    score: float


class _List(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    usage: PoolingUsage


class EmbeddingList(_List):
    data: list[Embedding]


class PoolingList(_List):
    data: list[Pooling]


class ClassificationList(_List):
    data: list[Classification]


class ScoreList(_List):
    data: list[Score]


class RankedDocument(Struct, gc=False):
    index: int
    relevance_score: float
    document: dict[str, Any] | UnsetType = UNSET


class Ranking(Struct):
    id: str
    model: str
    usage: PoolingUsage
    results: list[RankedDocument]  # best first

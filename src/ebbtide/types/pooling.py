"""What a front end must know of a model that embeds or classifies, and does not generate."""

from typing import Any, Literal, TypeAlias

import msgspec

# vLLM's names. Those that begin with "token_" give a row for each token, the others one an input.
PoolingTask: TypeAlias = Literal["embed", "classify", "token_embed", "token_classify"]
# How a query and a document become one input. "pair": as the tokenizer encodes two texts, with its
# separators and token types. "joined": as one text. "template": by a Jinja template, over two
# messages whose roles are "query" and "document".
PairFormat: TypeAlias = Literal["pair", "joined", "template"]

TOKEN_TYPES = "token_types"  # among an encoder's inputs


def is_by_token(task: PoolingTask) -> bool:
    return task.startswith("token_")


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """It is read from the checkpoint's configs, and needs no weights."""

    # The values in a row of each task's result. The first task is the model's own.
    widths: dict[PoolingTask, int]
    labels: tuple[str, ...] = ()  # of the values of "classify" and "token_classify"
    # The defaults of `PoolingParams`. For embeddings, the activation is normalising.
    use_activation: bool = True
    dimensions: int | None = None
    matryoshka_dimensions: tuple[int, ...] | None = None  # the only ones allowed; None for any
    prompts: dict[str, str] = {}  # texts to put before an input, by names such as "query"
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, a request says where its inputs' prompt ends
    num_token_types: int = 0  # 0 where the model has no embedding of them
    pair_format: PairFormat = "pair"
    score_template: str | None = None  # for "template"; None means the checkpoint's chat template
    template_kwargs: dict[str, Any] = {}
    # A single text too goes through the chat template: as a user's message, after any prompt as
    # the system's.
    texts_are_messages: bool = False

    @property
    def tasks(self) -> tuple[PoolingTask, ...]:
        return tuple(self.widths)

    @property
    def is_cross_encoder(self) -> bool:
        """Whether "classify" of a query with a document is their score."""
        return self.widths.get("classify") == 1

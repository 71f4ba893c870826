"""What goes into an engine and what comes out: token ids and bytes, never text."""

import functools
from collections.abc import Collection
from itertools import pairwise
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from ebbtide.pooling_params import PoolingParams
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.arrays import BoolArray, Float32Array, Int32Array, Int64Array
from ebbtide.types.images import PromptImage
from ebbtide.types.pooling import PoolingInfo
from ebbtide.types.vision import VisionConfig

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
# How the cause of an "error" begins if the fault is the request's own.
GRAMMAR_FAILURE = "the grammar cannot be followed"
IMAGE_FAILURE = "an image cannot be used"

PROMPT = -1  # in place of a choice, for scores of the prompt

MAX_BEAM_WIDTH = 128
# The most best tokens that a beam asks of one row. A runner must be able to report this many.
MAX_BEAM_CANDIDATES = 2 * MAX_BEAM_WIDTH


class Vocabulary(msgspec.Struct, frozen=True):
    """The bytes that each token id adds to a text. A choice's text is its tokens', joined."""

    data: bytes
    offsets: Int32Array  # [ids + 1] token i is data[offsets[i]:offsets[i + 1]]
    special: BoolArray  # [ids] adds nothing under `skip_special_tokens`
    known: BoolArray  # [ids] false at ids that the tokenizer skips; these are never drawn

    def without(self, token_ids: Collection[int]) -> "Vocabulary":
        """These keep their text, for a prompt that has them, but are never drawn."""
        if not token_ids:
            return self
        known = self.known.copy()
        known[[each for each in token_ids if 0 <= each < len(known)]] = False
        return msgspec.structs.replace(self, known=known)

    def bytes_of(self, token: int) -> bytes:
        """Empty for an id past the tokenizer's, which a padded embedding has."""
        if token >= len(self.known):
            return b""
        return self.data[self.offsets[token] : self.offsets[token + 1]]

    def pieces(self, at_least: int) -> list[bytes]:
        """`bytes_of` every id, and of as many more as it takes to make `at_least`."""
        data = self.data
        pieces = [data[start:end] for start, end in pairwise(self.offsets.tolist())]
        return pieces + [b""] * (at_least - len(pieces))


class ModelLimits(msgspec.Struct, frozen=True):
    """What a loaded model can take. Requests are checked against this before they are queued."""

    max_model_len: int  # a sequence of this length always fits in the KV cache alone
    vocab_size: int  # rows of the embedding, which may be more than the tokenizer has
    max_num_seqs: int
    max_logprobs: int
    keeps_checkpoints: bool = False  # of recurrent state; see `EngineRequest.checkpoints`
    # Set if it takes `PoolingRequest`s, and no others. `max_model_len` is then its longest input.
    pooling: PoolingInfo | None = None
    vision: VisionConfig | None = None  # set if it takes images
    why_no_images: str = ""  # a clause, for a refusal


class BeamSpec(msgspec.Struct, frozen=True, gc=False):
    width: int
    length_penalty: float


class ThinkingMarkers(msgspec.Struct, frozen=True, gc=False):
    """A grammar begins after `end`, if the output starts with the start, or that is empty."""

    start_token_ids: tuple[int, ...]
    end: bytes
    resume_token_ids: tuple[int, ...] = ()  # they must follow `end`


class Grammar(msgspec.Struct, gc=False):
    """What the output must match. `lark` is filled in when it has compiled in a trial."""

    lark: str = ""
    compiled_bytes: int = 0
    thinking: ThinkingMarkers | None = None
    is_slow_to_compile: bool = False
    header_token_ids: tuple[int, ...] = ()  # they must come before its text, after any thinking

    @property
    def most_lexer_states(self) -> int:
        """What the automaton may grow to as texts follow it. Then it is begun anew."""
        return 16_384 + self.compiled_bytes // 512


class AdapterRef(msgspec.Struct, frozen=True, gc=False):
    """A LoRA adapter that has been checked against its model. Only `digest` decides an answer."""

    name: str
    path: str  # as the user gave it
    folder: str
    digest: str  # of its files


class EngineRequest(msgspec.Struct, gc=False, tag=True):
    """A request that has passed every check."""

    request_id: int  # unique among all the models of a process
    prompt_token_ids: Int32Array
    # `max_tokens` is set, and the prompt and it together fit the context. It may be 0.
    params: SamplingParams
    # The model's end tokens; empty under `ignore_eos`, unless a grammar needs them to finish with.
    # `params.stop_token_ids` come on top.
    eos_token_ids: tuple[int, ...] = ()
    bad_word_token_ids: tuple[tuple[int, ...], ...] = ()
    # With a beam, the best `params.n` beams come out, best first, when the search ends.
    beam: BeamSpec | None = None
    priority: int = 0  # lower goes first
    cache_salt: str | None = None
    grammar: Grammar | None = None
    # Requests with the same group are one caller's, and count as one when slots are shared out.
    # Without a group a request may keep every slot to itself.
    group: int | None = None
    # Lengths of the prompt's prefixes that later prompts are likely to share, such as the system
    # prompt's. A model with recurrent state keeps a checkpoint at each. Others need none.
    checkpoints: tuple[int, ...] = ()
    adapter: AdapterRef | None = None
    images: tuple[PromptImage, ...] = ()  # in the prompt's order

    @property
    def end_token_ids(self) -> tuple[int, ...]:
        if not self.params.stop_token_ids:
            return self.eos_token_ids
        return tuple(dict.fromkeys((*self.eos_token_ids, *self.params.stop_token_ids)))


class PoolingRequest(msgspec.Struct, gc=False, tag=True):
    """One or more inputs for a pooling model, which have passed every check. N is their number.

    Its outputs are a `Started`, `Pooled` parts in the inputs' order, and a `Finished` of choice 0.
    """

    request_id: int  # unique among all the requests of a process
    token_ids: Int32Array  # [sum(lengths)] one input after another
    lengths: Int32Array  # [N] each from 1 to `max_model_len`
    params: PoolingParams  # as `resolved` returns them
    token_type_ids: Int32Array | None = None  # like `token_ids`; None for zeros
    # The first tokens of each input that are its prompt. Only a model without `pools_prompt` asks.
    prompt_length: int = 0
    priority: int = 0  # lower goes first
    group: int | None = None  # as in `EngineRequest`; without one, the request is a caller's all


AnyRequest: TypeAlias = EngineRequest | PoolingRequest


@functools.cache
def score_dtype(num_top: int) -> np.dtype[np.void]:
    """One position: its token, that token's logprob and rank, and the best tokens, best first."""
    return np.dtype(
        [
            ("token_id", np.int32),
            ("logprob", np.float32),
            ("rank", np.int32),
            ("top_token_ids", np.int32, (num_top,)),
            ("top_logprobs", np.float32, (num_top,)),
        ]
    )


class Scores(msgspec.Struct, array_like=True, gc=False):
    """The logprobs of a choice's next positions. A prompt's begin at its second token."""

    request_id: int
    choice: int  # or PROMPT
    records: bytes  # of `score_dtype`, since objects would take ten times as much


class Pooled(msgspec.Struct, array_like=True, gc=False):
    """The results of the next inputs of a `PoolingRequest`."""

    request_id: int
    num_inputs: int
    values: bytes  # float32 rows: one for each input, or for each of their tokens

    def rows(self, width: int) -> Float32Array:
        """Read-only. `width` is the request's `params.dimensions`."""
        return np.frombuffer(self.values, np.float32).reshape(-1, width)


class Started(msgspec.Struct, array_like=True, gc=False):
    """Sent once for a request whose prompt is computed, no later than its first token or finish."""

    request_id: int
    num_cached_tokens: int
    scheduled_time: float  # `time.monotonic` when it first left the queue


class Finished(msgspec.Struct, array_like=True, gc=False):
    """The end of one choice. A request is over when `params.n` choices have ended."""

    request_id: int
    choice: int
    reason: FinishReason
    # The stop string or the id from `stop_token_ids`; for "error", the cause.
    stop_reason: str | int | None = None
    # Bytes at the end of the choice's text that do not belong in it: an end token's, or a stop
    # string's and whatever followed it in the same token. Under `include_stop_str_in_output`,
    # only what followed. Special tokens have no bytes under `skip_special_tokens`.
    trim_bytes: int = 0
    cumulative_logprob: float | None = None  # of a beam


class StepOutputs(msgspec.Struct, array_like=True, gc=False):
    """What one step committed, to be read in the order of the fields. N is the tokens committed."""

    time: float  # `time.monotonic` at the end of the step
    started: list[Started]
    request_ids: Int64Array  # [N]
    choices: Int32Array  # [N]
    token_ids: Int32Array  # [N] in order within a choice
    scores: list[Scores]  # for requests that asked for logprobs
    finished: list[Finished]
    # By request: the bytes of a beam search, whose tokens stay in the engine until it ends.
    search_bytes: dict[int, int]
    pooled: list[Pooled] = []  # these are to be read before `finished`

    @property
    def has_updates(self) -> bool:
        parts = (self.started, self.scores, self.finished, self.search_bytes, self.pooled)
        return bool(len(self.token_ids) or any(parts))

"""What the scheduler and a runner say to each other in one step.

A running sequence has a slot: its row in `SequenceTables`. Axes in the comments below: S scheduled
sequences, R output rows. The step's token axis is the S chunks laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from ebbtide.types.arrays import Float32Array, Int32Array

# Stands in `SequenceTables.tokens` for the token that the last submitted step draws for that slot,
# until the step is collected. Only runners whose `overlaps` is true meet it.
PENDING_TOKEN = -1
# In `StepBatch.output_targets`: draw the next token, where any other value names a token to score.
DRAW = -1
# In `StepBatch.output_num_top`: the row needs no logprobs at all.
NO_LOGPROBS = -1
# In `TokenMasks.of_output`: the row may draw any token.
NO_MASK = -1
# In `StateRows.sources`: the sequence starts here, from a state of zeros.
NO_STATE = -1
# In `StepBatch.adapters`: the sequence is the base model's.
NO_ADAPTER = -1


class SamplerSpec(msgspec.Struct, frozen=True, gc=False):
    """All that decides a sequence's draws, besides its logits and its tokens so far.

    The sampler keeps nothing between steps: penalties and bad words are read off the sequence's
    tokens, so preemption, forks and rolled-back drafts have nothing to repair.
    """

    prompt_len: int
    seed: int = 0  # 64 bits, unsigned; noise is keyed on (seed, choice, position, token id)
    choice: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0  # `end_token_ids` cannot be drawn until this many tokens are out
    end_token_ids: tuple[int, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    # A word's last token cannot be drawn while the output so far ends with the others.
    bad_words: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class SequenceTables:
    """State by slot. The scheduler writes it; a runner reads it, and only during `submit`.

    What lies before a slot's next chunk changes only if the slot is among the `new_samplers`.
    """

    tokens: Int32Array  # [slots, max_model_len + 1]: the prompt, then the output
    # For each attention group [slots, blocks]: position p lies in the block at p // block_size.
    # Entries wholly behind a sliding window are never read.
    blocks: tuple[Int32Array, ...]


class TokenMasks(NamedTuple):
    """The tokens that grammars let a step's rows draw. M masks, and each allows at least one token.

    A mask comes before every other setting, and logprobs ignore it. Where `allowed_token_ids`,
    `bad_words` and `min_tokens` together leave none of its tokens, that draw ignores all three.
    """

    of_output: Int32Array  # [R] NO_MASK, or an index into `bits`; rows may share one
    # [M, ceil(vocabulary / 32)]: token t is allowed if bit t % 32 of word t // 32 is set.
    bits: Int32Array


class StateRows(NamedTuple):
    """Which blocks of recurrent state a step reads and writes. C checkpoints.

    No block that the step writes is read by another of its chunks.
    """

    sources: Int32Array  # [S] the state before the chunk, or NO_STATE
    targets: Int32Array  # [S] takes the state after it. It may be the source.
    # [S] So many of the chunk's last rows are drafts. The target takes the state before them, and
    # a log of their inputs.
    num_drafts: Int32Array
    num_replayed: Int32Array  # [S] rows of the source's log that were accepted, and apply first
    checkpoint_rows: Int32Array  # [C] on the token axis, ascending, and never a draft's
    checkpoint_blocks: Int32Array  # [C] each also takes the state after its row


class ImageRows(NamedTuple):
    """The tokens of one tile that a chunk has. Their ids must be valid, and are otherwise unused.

    Where a tile's tokens see one another, they must run to its end. They may start inside it.
    """

    first_row: int  # on the token axis
    encoded: Float32Array  # [tokens, `Vision.width`], contiguous: a slice of the tile's rows


@dataclass(slots=True)
class StepBatch:
    """One forward pass. The arrays are contiguous, and may be reused once `submit` has returned."""

    tables: SequenceTables
    slots: Int32Array  # [S]
    starts: Int32Array  # [S] position of the chunk's first token
    counts: Int32Array  # [S] tokens in the chunk, at least 1
    # Rows whose logits are needed, in ascending order. A row repeats when several choices draw
    # from it. R is at most the token budget plus the number of slots.
    output_rows: Int32Array  # [R] index on the token axis
    output_slots: Int32Array  # [R] whose sampler and tokens the draw uses
    output_targets: Int32Array  # [R] DRAW, or the token to score
    output_num_top: Int32Array  # [R] NO_LOGPROBS, or how many of the best tokens to report
    # Slots whose sampler changed since the last step. They hold until they are replaced.
    new_samplers: list[tuple[int, SamplerSpec]]
    masks: TokenMasks | None = None
    # Some masks depend on pending tokens. All come by `OverlappingRunner.sample`, and until then
    # the runner may go on reading the batch.
    masks_follow: bool = False
    states: StateRows | None = None  # for a model with recurrent layers
    # Runs the MTP head in place of the model, on one token for each slot. Its hidden rows are those
    # of the sources in `states`, or else those that its last such pass made for the slots.
    is_mtp: bool = False
    # Contiguous, and the caller's own. A model with a `HiddenInput` op reads [tokens, its width].
    hidden_input: Float32Array | None = None
    # A `HiddenOutput` op fills its first rows: one for each token, or output row, as the op has.
    hidden_output: Float32Array | None = None
    # [S] NO_ADAPTER, or a number in the runner's `AdapterStore`. None if no chunk has one.
    adapters: Int32Array | None = None
    images: Sequence[ImageRows] = ()  # in ascending order
    # [tokens, 3], for M-RoPE: see `mrope_positions`. None if no chunk lies in or after an image.
    rope_positions: Int32Array | None = None


@dataclass(slots=True)
class ModelRunnerOutput:
    """One entry per output row, valid until the next `collect`.

    Logprobs come from the unfiltered logits and are finite. They and the ranks mean something only
    in rows that asked, and a row of the two tables only up to that row's `output_num_top`.
    """

    token_ids: Int32Array  # [R] the token drawn or scored
    logprobs: Float32Array  # [R]
    ranks: Int32Array  # [R] 1 for the best token
    top_token_ids: Int32Array  # [R, largest output_num_top] best first, ties to the lower id
    top_logprobs: Float32Array  # same shape


class StepInterrupted(BaseException):
    """A runner gave up a step because it was asked to. Like KeyboardInterrupt, it is no failure."""


class TracedJob(NamedTuple):
    """A CPU step's tasks between two barriers. The calling thread's own work is a job of one."""

    kind: str  # of its op
    bytes_read: int  # of weights, KV and recurrent state
    task_seconds: list[float]


class Span(NamedTuple):
    """A stretch of a profile, on the clock of `time.monotonic_ns`."""

    name: str
    start_ns: int
    end_ns: int

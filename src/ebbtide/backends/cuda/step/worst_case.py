"""Steps that take the most memory and use every kernel, with all their KV in block 0."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ebbtide.backends.cuda.linear.products import MOST_FUSED_ROWS
from ebbtide.backends.cuda.step.sampler import MAX_EDITS
from ebbtide.backends.cuda.step.stepper import Design
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import (
    DRAW,
    NO_STATE,
    PENDING_TOKEN,
    ImageRows,
    SamplerSpec,
    SequenceTables,
    StateRows,
    StepBatch,
)


def worst_batches(design: Design, context: int) -> Iterator[StepBatch]:
    """The longest prompts, the most decodes, and one decode of a pending token."""
    shape = design.shape
    most_chunks = min(shape.max_slots, shape.max_tokens)
    left = shape.max_tokens - context * np.arange(most_chunks)
    prompts = _batch(design, context, np.minimum(left[left > 0], context).astype(np.int32), token=0)
    yield replace(prompts, images=_images(design, prompts.counts))
    if shape.max_tokens > MOST_FUSED_ROWS:  # quantised products then have a kernel of their own
        left = MOST_FUSED_ROWS - context * np.arange(most_chunks)
        yield _batch(design, context, np.minimum(left[left > 0], context).astype(np.int32), token=0)
    decodes = _batch(design, context, np.ones(most_chunks, np.int32), token=0)
    yield decodes
    if design.model.mtp_ops:
        yield replace(decodes, is_mtp=True)
    yield _batch(design, context, np.ones(1, np.int32), token=PENDING_TOKEN)


def _images(design: Design, counts: Int32Array) -> list[ImageRows]:
    if (vision := design.model.vision) is None:
        return []
    chunks = zip((counts.cumsum() - counts).tolist(), counts.tolist(), strict=True)
    return [
        ImageRows(first, np.broadcast_to(np.float32(0), (count, vision.width)))
        for first, count in chunks
    ]


def _batch(design: Design, context: int, counts: Int32Array, token: int) -> StepBatch:
    max_slots, vocab_size = design.shape.max_slots, design.model.vocab_size
    blocks = np.broadcast_to(np.int32(0), (max_slots, design.block_columns(context)))
    tokens = np.broadcast_to(np.int32(token), (max_slots, context + 1))
    slots = np.arange(len(counts), dtype=np.int32)
    # Later slices of logits reuse the first one's memory.
    output_slots = slots.repeat(counts)[: design.slice_rows]
    num_outputs = len(output_slots)
    listed = range(min(MAX_EDITS // design.slice_rows, vocab_size))
    sampler = SamplerSpec(
        prompt_len=0,
        temperature=1.0,
        top_k=50,
        top_p=0.9,
        repetition_penalty=1.1,
        logit_bias=tuple((token, 1.0) for token in listed),
        allowed_token_ids=tuple(listed),
    )
    zeros = np.zeros_like(slots)
    return StepBatch(
        tables=SequenceTables(tokens, (blocks,) * len(design.model.kv_specs)),
        slots=slots,
        starts=zeros,
        counts=counts,
        output_rows=np.arange(num_outputs, dtype=np.int32),
        output_slots=output_slots,
        output_targets=np.full(num_outputs, DRAW, np.int32),
        output_num_top=np.full(num_outputs, design.shape.max_top_logprobs, np.int32),
        new_samplers=[(slot, sampler) for slot in slots.tolist()],
        states=StateRows(np.full_like(slots, NO_STATE), zeros, zeros, zeros, zeros[:0], zeros[:0]),
    )

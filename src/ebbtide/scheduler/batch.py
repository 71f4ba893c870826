"""Turns the chunks chosen for a step into a `StepBatch`, and remembers what each row is for."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ebbtide.scheduler.sequence import Sequence
from ebbtide.scheduler.slots import SlotTable
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import DRAW, PENDING_TOKEN, StepBatch


class Chunks(NamedTuple):
    """For each slot, the positions from `starts` up to `ends`."""

    slots: Int32Array
    starts: Int32Array
    ends: Int32Array


class PromptChunk(NamedTuple):
    """A chunk of a prompt that is scored, or that no token follows."""

    sequence: Sequence
    end: int
    score_rows: Int32Array  # into the step's result


@dataclass(slots=True)
class SchedulerOutput:
    """A step that is about to be submitted, and all that is needed to take its result in."""

    batch: StepBatch
    chunks: Chunks
    draw_slots: Int32Array  # [draws]
    draw_positions: Int32Array  # [draws] where each token goes
    draw_rows: Int32Array  # [draws] into the step's result
    prompts: list[PromptChunk]
    # [draws] Draft tokens stand in the table from the draw's position on. Each has a row of its
    # own after the draw's, which draws what would follow it. A count may be lowered later.
    num_drafts: Int32Array | None = None
    start_time: float = 0.0  # on the clock of a budget that times steps


class BatchBuilder:
    def __init__(self, max_slots: int) -> None:
        # Slices of these serve every step in which each row is a draw.
        self._counting = np.arange(max_slots, dtype=np.int32)
        self._all_draws = np.full(max_slots, DRAW, np.int32)

    def build(
        self, table: SlotTable, chunks: Chunks, step: int, unusual: list[Sequence]
    ) -> SchedulerOutput:
        """Counts the chunks as planned. `unusual` sequences' prompts need more than one draw."""
        slots, starts, ends = chunks
        counts = ends - starts
        last_rows = counts.cumsum(dtype=np.int32) - 1
        caught_up = ends == table.num_tokens[slots]
        draw_slots, positions, rows = slots[caught_up], ends[caught_up], last_rows[caught_up]
        table.num_computed_tokens[slots] = ends
        table.last_step[slots] = step
        table.num_tokens[draw_slots] = positions + 1
        table.tables.tokens[draw_slots, positions] = PENDING_TOKEN

        batch = StepBatch(
            tables=table.tables,
            slots=slots,
            starts=starts,
            counts=counts,
            output_rows=rows,
            output_slots=draw_slots,
            output_targets=self._all_draws[: len(rows)],
            output_num_top=table.num_top[draw_slots],
            new_samplers=[],
        )
        plan = SchedulerOutput(
            batch, chunks, draw_slots, positions, self._counting[: len(rows)], []
        )
        if unusual:
            _add_prompt_rows(plan, table, last_rows, step, unusual)
        if table.new_samplers:
            batch.new_samplers.extend(table.new_samplers.items())
            table.new_samplers.clear()
        return plan


def _add_prompt_rows(
    plan: SchedulerOutput,
    table: SlotTable,
    last_rows: Int32Array,
    step: int,
    sequences: list[Sequence],
) -> None:
    """Adds the rows that score prompt tokens, and those from which further choices draw."""
    batch = plan.batch
    index_of_slot = {slot: index for index, slot in enumerate(batch.slots.tolist())}
    # Each part is [4, rows]: the row on the token axis, the slot, the target and `num_top`.
    parts = [
        np.stack([batch.output_rows, plan.draw_slots, batch.output_targets, batch.output_num_top])
    ]
    num_rows = len(plan.draw_slots)
    scored = []
    for sequence in sequences:
        if (index := index_of_slot.get(sequence.slot)) is None:
            continue
        request = sequence.request
        start, end = int(plan.chunks.starts[index]), int(plan.chunks.ends[index])
        if end == request.prompt_len and sequence.spare_slots and request.search is None:
            parts.append(_choice_rows(table, sequence, int(last_rows[index]), step))
            num_rows += len(sequence.spare_slots)
        first_row = num_rows
        if request.num_scored_tokens is not None:
            # Position p scores token p + 1. What was scored before a preemption stays scored.
            first = max(start, request.num_scored_tokens)
            positions = np.arange(first, min(end, request.prompt_len - 1))
            rows = positions + (last_rows[index] + 1 - end)
            targets = request.source.prompt_token_ids[positions + 1]
            num_top = request.source.params.prompt_logprobs or 0
            parts.append(np.stack(np.broadcast_arrays(rows, sequence.slot, targets, num_top)))
            num_rows += len(positions)
        scored.append((sequence, end, slice(first_row, num_rows)))

    outputs = np.concatenate(parts, axis=1, dtype=np.int32)
    order = np.argsort(outputs[0], kind="stable")
    batch.output_rows, batch.output_slots, batch.output_targets, batch.output_num_top = (
        column[order] for column in outputs
    )
    places = np.argsort(order).astype(np.int32)
    plan.prompts = [PromptChunk(sequence, end, places[rows]) for sequence, end, rows in scored]
    plan.draw_rows = np.flatnonzero(batch.output_targets == DRAW).astype(np.int32)
    plan.draw_slots = batch.output_slots[plan.draw_rows]
    plan.draw_positions = table.num_tokens[plan.draw_slots] - 1


def _choice_rows(table: SlotTable, sequence: Sequence, row: int, step: int) -> Int32Array:
    """Lets choices 1, 2, ... draw their first tokens in the spare slots, from the same logits."""
    prompt = sequence.request.source.prompt_token_ids
    for choice, slot in enumerate(sequence.spare_slots, start=1):
        table.tables.tokens[slot, : len(prompt)] = prompt
        table.set_draws(slot, sequence, choice)
    slots = np.array(sequence.spare_slots, np.int32)
    table.num_tokens[slots] = len(prompt) + 1
    table.last_step[slots] = step
    return np.stack(np.broadcast_arrays(row, slots, DRAW, table.num_top[slots]), dtype=np.int32)

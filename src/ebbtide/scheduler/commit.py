"""Takes a step's result in: stores the tokens, and starts, branches and ends requests.

Ordinary draws are committed together. A draw gets a look of its own only if it is a request's
first or last, could be an end token, or belongs to a sequence with stop strings, logprobs or beams.
"""

import numpy as np
from numpy.typing import NDArray

from ebbtide.request import PROMPT, Finished, Scores, Started, score_dtype
from ebbtide.scheduler.batch import PromptChunk, SchedulerOutput
from ebbtide.scheduler.beams import Beam, BeamSearch
from ebbtide.scheduler.outputs import OutputBuffer
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Request, Sequence
from ebbtide.scheduler.stops import LENGTH, Ending, StopRules
from ebbtide.scheduler.waiting import WaitingQueue
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import NO_LOGPROBS, ModelRunnerOutput


class Committer:
    def __init__(
        self, running: RunningSet, waiting: WaitingQueue, rules: StopRules, vocab_size: int
    ) -> None:
        self.requests: dict[int, Request] = {}  # the open ones, by id
        self.outputs = OutputBuffer()
        self.num_prompt_tokens = 0
        self.num_generated_tokens = 0
        self._running = running
        self._waiting = waiting
        self._rules = rules
        self._may_end = np.zeros(vocab_size, np.bool_)  # true at every open request's end tokens

    def open(self, request: Request) -> None:
        if not self.requests:
            self._may_end.fill(False)
        for token in request.source.end_token_ids:
            if token < len(self._may_end):
                self._may_end[token] = True
        self.requests[request.source.request_id] = request

    def commit(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> None:
        running = self._running
        table = running.slots
        running.num_collected += 1
        slots, _, ends = plan.chunks
        draw_slots, positions, rows = plan.draw_slots, plan.draw_positions, plan.draw_rows
        if running.retired:
            # These ended after the step was planned, and what it drew for them is dropped.
            is_open = np.ones(table.size, np.bool_)
            is_open[running.retired] = False
            slots, ends = slots[is_open[slots]], ends[is_open[slots]]
            kept = is_open[draw_slots]
            draw_slots, positions, rows = draw_slots[kept], positions[kept], rows[kept]
            running.close_retired()

        tokens = result.token_ids[rows]
        table.tables.tokens[draw_slots, positions] = tokens
        running.blocks.commit(slots, ends)
        if len(draw_slots) < len(slots) or plan.prompts:
            self._count_prompts(slots, ends)
        for chunk in plan.prompts:
            self._commit_prompt(chunk, result)
        self._commit_draws(draw_slots, positions, rows, tokens, result)

    def commit_accepted(
        self, slots: Int32Array, positions: Int32Array, rows: Int32Array, result: ModelRunnerOutput
    ) -> None:
        """Takes in a further token for each slot, drawn after a draft token that proved right."""
        table = self._running.slots
        table.num_computed_tokens[slots] = positions
        table.num_tokens[slots] = positions + 1
        table.tables.tokens[slots, positions] = tokens = result.token_ids[rows]
        self._running.blocks.commit(slots, positions)
        self._commit_draws(slots, positions, rows, tokens, result)

    def _commit_draws(
        self,
        draw_slots: Int32Array,
        positions: Int32Array,
        rows: Int32Array,
        tokens: Int32Array,
        result: ModelRunnerOutput,
    ) -> None:
        """Every drawn token comes through here, in order, and at most one for a slot at a time."""
        table = self._running.slots
        is_watched = (positions >= table.watch_from[draw_slots]) | self._may_end[tokens]
        (watched,) = is_watched.nonzero()
        if not len(watched):
            self._emit(draw_slots, tokens)
            return

        is_output = ~table.is_beam[draw_slots]
        self._add_scores(result, rows[is_output], draw_slots[is_output])
        self._emit(draw_slots[is_output], tokens[is_output])
        # Looked up first, because slots change hands below. A spare slot has no sequence.
        sequences = [table.sequences[slot] for slot in draw_slots[watched].tolist()]
        details = (column[watched].tolist() for column in (tokens, positions, rows))
        for sequence, token, position, row in zip(sequences, *details, strict=True):
            if sequence is None:
                continue
            if sequence.request.search is not None:
                self._commit_beam(sequence, sequence.request.search, result, row)
                continue
            if not sequence.request.started:
                self._start(sequence.request)
                self._branch(sequence)
            self._check_ending(sequence, token, position)

    def end_without_output(self, request: Request) -> None:
        """Ends a request for no tokens, once its prompt is computed."""
        self._start(request)
        self.report_end(request, LENGTH, range(request.source.params.n))
        self.close(request)

    def report_end(self, request: Request, ending: Ending, choices: range | list[int]) -> None:
        request_id = request.source.request_id
        self.outputs.finished.extend(Finished(request_id, choice, *ending) for choice in choices)

    def close(self, request: Request) -> None:
        # From the last, so that none takes the place of another that is about to go.
        for sequence in reversed(list(request.sequences.values())):
            self._running.release(sequence)
        del self.requests[request.source.request_id]

    def _emit(self, slots: Int32Array, tokens: Int32Array) -> None:
        table = self._running.slots
        self.outputs.add_tokens(table.request_ids[slots], table.choices[slots], tokens)
        self.num_generated_tokens += len(tokens)

    def _add_scores(self, result: ModelRunnerOutput, rows: Int32Array, slots: Int32Array) -> None:
        table = self._running.slots
        widths = table.num_top[slots]
        for num_top in set(widths.tolist()) - {NO_LOGPROBS}:
            alike = widths == num_top
            for slot, record in zip(
                slots[alike], _records(result, rows[alike], num_top), strict=True
            ):
                owner = (int(table.request_ids[slot]), int(table.choices[slot]))
                self.outputs.scores.append(Scores(*owner, record.tobytes()))

    def _commit_prompt(self, chunk: PromptChunk, result: ModelRunnerOutput) -> None:
        request = chunk.sequence.request
        if chunk.sequence.slot == NO_SLOT:  # aborted
            return
        if request.num_scored_tokens is not None and len(chunk.score_rows):
            records = _records(result, chunk.score_rows, request.source.params.prompt_logprobs or 0)
            self.outputs.scores.append(Scores(request.source.request_id, PROMPT, records.tobytes()))
            request.num_scored_tokens += len(records)
        if request.max_len == request.prompt_len and chunk.end == request.prompt_len - 1:
            self.end_without_output(request)

    def _start(self, request: Request) -> None:
        self.outputs.started.append(
            Started(
                request.source.request_id, request.num_cached_tokens or 0, request.scheduled_time
            )
        )
        request.started = True
        request.num_branches = 1
        request.num_scored_tokens = None
        self._count_prompt(request, request.prompt_len)

    def _count_prompts(self, slots: Int32Array, ends: Int32Array) -> None:
        for slot, end in zip(slots.tolist(), ends.tolist(), strict=True):
            sequence = self._running.slots.sequences[slot]
            if sequence is not None and not sequence.request.started:
                self._count_prompt(sequence.request, end)

    def _count_prompt(self, request: Request, num_tokens: int) -> None:
        """What is computed again after a preemption does not count again."""
        self.num_prompt_tokens += max(num_tokens - request.num_counted_tokens, 0)
        request.num_counted_tokens = max(num_tokens, request.num_counted_tokens)

    def _branch(self, first: Sequence) -> None:
        """Makes choices 1, 2, ... Those that had no spare slot begin again from the prompt."""
        request, running = first.request, self._running
        running.slots.set_bounds(first)
        if request.source.params.n == 1:
            return
        drawn = running.slots.tables.tokens[list(first.spare_slots), request.prompt_len].tolist()
        running.release_spare_slots(first)
        for choice in range(1, request.source.params.n):
            child = running.new_sequence(request, choice, first.priority)
            if choice > len(drawn):
                self._waiting.push(child)
            elif not self._check_ending(child, drawn[choice - 1], request.prompt_len):
                running.fork(first, child, drawn[choice - 1])

    def _check_ending(self, sequence: Sequence, token: int, position: int) -> bool:
        """Ends the sequence if the token at this position does, and says whether it did."""
        request = sequence.request
        num_output = position + 1 - request.prompt_len
        ending, sequence.tail = self._rules.check(
            request.source, request.stop_strings, sequence.tail, token, num_output
        )
        if ending is None:
            return False
        self.outputs.finished.append(Finished(request.source.request_id, sequence.choice, *ending))
        self._running.release(sequence)
        if not request.sequences:
            self.close(request)
        return True

    def _commit_beam(
        self, sequence: Sequence, search: BeamSearch, result: ModelRunnerOutput, row: int
    ) -> None:
        request = sequence.request
        if not request.started:
            self._start(request)
            self._running.release_spare_slots(sequence)
        sequence.parked = True
        if not search.offer(sequence.choice, result.top_token_ids[row], result.top_logprobs[row]):
            return
        search.advance()
        if search.live:
            self.outputs.search_bytes[request.source.request_id] = search.num_bytes
            self._follow_beams(request, search.live)
        else:
            self._emit_beams(request, search)
            self.close(request)

    def _follow_beams(self, request: Request, beams: list[Beam]) -> None:
        """A beam's best continuation inherits its sequence, and the others are forked from it."""
        running = self._running
        parents = {sequence.choice: sequence for sequence in request.sequences.values()}
        for index in sorted(parents.keys() - {beam.parent for beam in beams}):
            running.release(parents[index])
        for choice, beam in enumerate(beams):
            parent = parents[beam.parent]
            if not parent.parked:
                child = running.new_sequence(request, choice, parent.priority)
                running.fork(parent, child, beam.token)
                continue
            parent.parked = False
            parent.choice = choice
            running.slots.output_of(parent)[-1] = beam.token
            if parent.slot == NO_SLOT:
                self._waiting.push(parent)
            else:
                running.slots.set_bounds(parent)

    def _emit_beams(self, request: Request, search: BeamSearch) -> None:
        request_id, outputs, results = request.source.request_id, self.outputs, search.results
        for choice in range(request.source.params.n):
            # A vocabulary can be too small to give as many texts as were asked for.
            beam = results[choice] if choice < len(results) else Beam()
            tokens, records = search.output_of(beam)
            if records:
                outputs.scores.append(Scores(request_id, choice, records))
            request_ids = np.full(len(tokens), request_id, np.int64)
            outputs.add_tokens(request_ids, np.full(len(tokens), choice, np.int32), tokens)
            self.num_generated_tokens += len(tokens)
            ending = beam.ending or LENGTH
            outputs.finished.append(Finished(request_id, choice, *ending, beam.logprob))


def _records(result: ModelRunnerOutput, rows: Int32Array, num_top: int) -> NDArray[np.void]:
    records = np.empty(len(rows), score_dtype(num_top))
    records["token_id"] = result.token_ids[rows]
    records["logprob"] = result.logprobs[rows]
    records["rank"] = result.ranks[rows]
    records["top_token_ids"] = result.top_token_ids[rows, :num_top]
    records["top_logprobs"] = result.top_logprobs[rows, :num_top]
    return records

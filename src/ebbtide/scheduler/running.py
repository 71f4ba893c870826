"""The running sequences, and every way in and out: admission, fork, preemption and release.

This is the only place where slots and blocks change hands. Neither is given up while a step that
uses it is uncollected.
"""

import enum
import time
from bisect import bisect_left, insort
from operator import attrgetter

import numpy as np

from ebbtide.kv_cache.disk_tier import ReadStart
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.scheduler.adapters import AdapterSource, Hold, SlotAdapters
from ebbtide.scheduler.fair_share import FairShare
from ebbtide.scheduler.images import SlotImages
from ebbtide.scheduler.sequence import NO_SLOT, Request, Sequence
from ebbtide.scheduler.slots import SlotTable
from ebbtide.scheduler.waiting import WaitingQueue
from ebbtide.types.arrays import Int32Array

_RANK = attrgetter("rank")


class Admission(enum.Enum):
    DONE = enum.auto()
    NO_ROOM = enum.auto()  # of slots, blocks or adapters
    NO_BUDGET = enum.auto()  # the prompt may not be split, and does not fit in this step
    LATER = enum.auto()  # it waits for another's prefix, for the disk, or for its adapter's turn


class RunningSet:
    def __init__(
        self,
        blocks: BlockManager,
        waiting: WaitingQueue,
        *,
        swaps: bool,
        splits_prompts: bool,
        adapters: AdapterSource | None,
        images: SlotImages,
    ) -> None:
        self.blocks = blocks
        self.slots = SlotTable(blocks.tables)
        self.adapters = SlotAdapters(self.slots.size, adapters)
        self.images = images
        self.sequences: list[Sequence] = []  # by rank
        self.num_requests = 0
        self.num_submitted = 0  # steps
        self.num_collected = 0
        self.retired: list[int] = []  # slots of ended sequences that an uncollected step uses
        self.num_preemptions = 0
        self.num_queried_tokens = 0
        self.num_hit_tokens = 0
        self.num_disk_hit_tokens = 0  # a part of those
        self._waiting = waiting
        self._fair_share = FairShare(self.slots.size)
        self._swaps = swaps
        self._splits_prompts = splits_prompts
        # Taking a whole prompt's blocks at once keeps out what would only be preempted half done.
        # A window gives blocks back as the prompt goes by, so there it would ask far too much.
        # Where pages are slow to map, the room is only checked, and each step takes its own.
        keeps_all = all(spec.sliding_window is None for spec in blocks.specs)
        self._reserves_whole = keeps_all and not blocks.maps_ahead
        self._checks_whole = keeps_all and blocks.maps_ahead
        self._order: Int32Array | None = None

    @property
    def order(self) -> Int32Array:
        """The sequences' slots, by rank. The array is replaced, never changed."""
        if self._order is None:
            self._order = np.array([sequence.slot for sequence in self.sequences], np.int32)
        return self._order

    @property
    def is_settled(self) -> bool:
        """Whether every step is collected, which preemption and rollback need."""
        return self.num_submitted == self.num_collected

    def slots_needed(self, sequence: Sequence) -> int:
        """One for each choice or beam, but waiting for over half would leave too many idle."""
        request = sequence.request
        if sequence.is_surplus or request.num_branches == 1:
            return 1
        most = (
            (self.slots.size + 1) // 2 if request.source.group is None else self._fair_share.share
        )
        return min(request.num_branches, most)

    def new_sequence(self, request: Request, choice: int, priority: int) -> Sequence:
        """The caller queues it, forks it or releases it."""
        sequence = request.new_sequence(choice, priority)
        self._fair_share.join(sequence)
        return sequence

    def admit(self, sequence: Sequence, budget: int) -> Admission:
        """Gives a waiting sequence a slot, its cached or swapped KV and blocks to go on with."""
        slots, request = self.slots, sequence.request
        slot = slots.take()
        if (hold := self.adapters.hold(slot, request)) is not Hold.DONE:
            slots.give_back(slot)
            return Admission.LATER if hold is Hold.LATER else Admission.NO_ROOM
        num_tokens = slots.fill_row(
            slot, request.source.prompt_token_ids, slots.output_of(sequence)
        )
        outcome, computed = self._open(sequence, slot, num_tokens, budget)
        if outcome is not Admission.DONE:
            self._free(slot)
            return outcome

        if request.num_cached_tokens is None:
            request.num_cached_tokens = computed
            request.scheduled_time = time.monotonic()
            if self.blocks.enable_prefix_caching:
                self.num_queried_tokens += request.prompt_len
                self.num_hit_tokens += computed
        if request.num_branches > 1:
            num_spare = min(request.num_branches - 1, len(slots.free))
            sequence.spare_slots = tuple(slots.take() for _ in range(num_spare))
        sequence.num_uncached = None
        self._waiting.serve(sequence)
        self.adapters.note_admission()
        self._enter(sequence, slot, num_tokens, computed)
        if self.blocks.disk is not None and slot in self.blocks.disk.reads:
            slots.horizon[slot] = computed
        return Admission.DONE

    def finish_reads(self) -> None:
        """Lets the sequences go on whose prefixes have come from disk, or will not."""
        if self.blocks.disk is None or not self.blocks.disk.is_awaited:
            return
        slots = self.slots
        for slot, computed in self.blocks.disk.finish_reads().items():
            sequence = slots.sequences[slot]
            assert sequence is not None
            request = sequence.request
            if not request.started and not request.num_counted_tokens:  # or it was preempted
                gained = max(computed - (request.num_cached_tokens or 0), 0)
                request.num_cached_tokens = (request.num_cached_tokens or 0) + gained
                self.num_hit_tokens += gained
                self.num_disk_hit_tokens += gained
            slots.num_computed_tokens[slot] = computed
            slots.set_bounds(sequence)
            if self._reserves_whole:
                self.blocks.reserve(slot, int(slots.num_tokens[slot]))

    def look_ahead(self, sequence: Sequence) -> None:
        """Sets a waiting sequence's `num_uncached`, if a slot is free to look it up in.

        It also has a running prompt leave a checkpoint where this one parts from it.
        """
        slots, prompt = self.slots, sequence.request.source.prompt_token_ids
        output = slots.output_of(sequence)
        if sequence.swapped is not None:
            sequence.num_uncached = len(prompt) + len(output) - sequence.swapped.num_tokens
            return
        if not slots.free:
            return
        slot = slots.take()
        num_tokens = slots.fill_row(slot, prompt, output)
        cached = self._look_up(sequence, slot, num_tokens) + self.blocks.tokens_in_flight(slot)
        if self.blocks.disk is not None:
            cached = max(cached, self.blocks.disk.hit_length(slot))
        sequence.num_uncached = num_tokens - cached
        _spare_hashes(sequence)
        self.blocks.free(slot)
        slots.give_back(slot)

    def fork(self, parent: Sequence, child: Sequence, token: int) -> None:
        """Starts `child` on the parent's tokens, with `token` for the last, which is not computed.

        It shares the parent's KV if there is room, and otherwise waits to compute its own.
        """
        slots = self.slots
        child.output = slots.output_of(parent).copy()
        child.output[-1] = token
        if parent.slot != NO_SLOT and slots.free:
            slot = slots.take()
            num_tokens = slots.fill_row(slot, parent.request.source.prompt_token_ids, child.output)
            child.hashes = self.blocks.fork(parent.slot, slot, num_tokens - 1)
            if child.hashes is not None:
                self.adapters.hold(slot, child.request)
                self._enter(child, slot, num_tokens, num_tokens - 1)
                return
            slots.give_back(slot)
        self._waiting.push(child)

    def preempt(self, sequence: Sequence) -> None:
        """Takes away the sequence's slot and KV, and nothing else."""
        assert self.is_settled
        slot = sequence.slot
        sequence.output = self.slots.output_of(sequence).copy()
        # A parked beam may not survive the round, so it is not worth saving.
        if self._swaps and not sequence.parked and self.slots.num_computed_tokens[slot] > 0:
            sequence.swapped = self.blocks.swap_out(slot)
        _spare_hashes(sequence)
        self._leave(sequence)
        self.num_preemptions += 1
        if not sequence.parked:
            self._waiting.push(sequence)

    def release(self, sequence: Sequence) -> None:
        """Forgets a sequence, whatever state it is in."""
        del sequence.request.sequences[sequence.serial]
        if sequence.slot != NO_SLOT:
            self._leave(sequence)
        else:
            self._waiting.remove(sequence)
        self.drop_swapped(sequence)
        if (successor := self._fair_share.leave(sequence)) is not None:
            self._make_regular(successor)

    def drop_swapped(self, sequence: Sequence) -> None:
        if sequence.swapped is not None:
            self.blocks.drop(sequence.swapped)
            sequence.swapped = None

    def release_spare_slots(self, sequence: Sequence) -> None:
        for slot in sequence.spare_slots:
            self._close(slot)
        sequence.spare_slots = ()

    def close_retired(self) -> None:
        retired, self.retired = self.retired, []
        for slot in retired:
            self._close(slot)

    def reset(self) -> None:
        """Empties every slot without trusting the books. No step may be uncollected."""
        for slot in range(self.slots.size):
            self.blocks.free(slot)
            self.adapters.release(slot)
            self.images.release(slot)
        self.slots = SlotTable(self.blocks.tables)
        self.sequences, self.retired, self._order = [], [], None
        self._fair_share = FairShare(self.slots.size)
        self.num_requests = 0
        self.num_submitted = self.num_collected

    def _make_regular(self, sequence: Sequence) -> None:
        is_queued = sequence in self._waiting
        self._waiting.remove(sequence)
        if sequence.slot != NO_SLOT:
            del self.sequences[bisect_left(self.sequences, sequence.rank, key=_RANK)]
        sequence.set_rank(sequence.priority, is_surplus=False)
        if sequence.slot != NO_SLOT:
            insort(self.sequences, sequence, key=_RANK)
            self._order = None
        elif is_queued:
            self._waiting.push(sequence)

    def _open(
        self, sequence: Sequence, slot: int, num_tokens: int, budget: int
    ) -> tuple[Admission, int]:
        """Returns the outcome and the tokens already computed. It may leave the slot open."""
        blocks = self.blocks
        if sequence.swapped is not None:
            restored = blocks.swap_in(slot, sequence.swapped)
            if restored is None:
                return Admission.NO_ROOM, 0
            # From here it holds its KV like any running sequence, and waits there for more.
            sequence.swapped = None
            return Admission.DONE, restored

        computed = self._look_up(sequence, slot, num_tokens)
        if blocks.tokens_in_flight(slot):
            return Admission.LATER, 0
        if not self._splits_prompts and num_tokens - computed > budget:
            return Admission.NO_BUDGET, 0
        if (outcome := self._begin_read(sequence, slot, computed, num_tokens)) is not None:
            return outcome, computed
        if self._checks_whole and self.sequences and not blocks.has_room_for_prompts():
            return Admission.NO_ROOM, 0
        end = num_tokens if self._reserves_whole else min(num_tokens, computed + budget)
        return (Admission.DONE if blocks.reserve(slot, end) else Admission.NO_ROOM), computed

    def _begin_read(
        self, sequence: Sequence, slot: int, computed: int, num_tokens: int
    ) -> Admission | None:
        """None if the sequence is to compute all that memory lacks."""
        disk, request = self.blocks.disk, sequence.request
        is_scoring = request.num_scored_tokens is not None and not request.started
        if disk is None or is_scoring or request.max_len == request.prompt_len:
            return None
        match disk.begin_read(slot, computed, num_tokens):
            case ReadStart.BEGUN:
                return Admission.DONE
            case ReadStart.LATER:
                return Admission.LATER
            # Computing can take less room, so one with nobody to wait for tries that.
            case ReadStart.NO_ROOM if self.sequences:
                return Admission.NO_ROOM
        return None

    def _look_up(self, sequence: Sequence, slot: int, num_tokens: int) -> int:
        """Opens the slot on the sequence's cached prefix, and returns its length."""
        request = sequence.request
        if sequence.hashes is None:
            sequence.hashes = self.blocks.hashes_for(request.source)
        # Positions whose logits are needed are always computed.
        max_cached = (
            num_tokens - 1 if request.num_scored_tokens is None else request.num_scored_tokens
        )
        return self.blocks.open(slot, sequence.hashes, num_tokens, max_cached)

    def _enter(self, sequence: Sequence, slot: int, num_tokens: int, computed: int) -> None:
        self.slots.seat(sequence, slot, num_tokens, computed)
        self.images.seat(self.slots, sequence)
        insort(self.sequences, sequence, key=_RANK)
        self._order = None
        sequence.request.num_running += 1
        self.num_requests += sequence.request.num_running == 1

    def _leave(self, sequence: Sequence) -> None:
        del self.sequences[bisect_left(self.sequences, sequence.rank, key=_RANK)]
        self._order = None
        sequence.request.num_running -= 1
        self.num_requests -= sequence.request.num_running == 0
        self.slots.sequences[sequence.slot] = None
        self.images.release(sequence.slot)
        self._close(sequence.slot)
        sequence.slot = NO_SLOT
        self.release_spare_slots(sequence)

    def _close(self, slot: int) -> None:
        if self.slots.last_step[slot] > self.num_collected:
            self.retired.append(slot)
        else:
            self._free(slot)

    def _free(self, slot: int) -> None:
        self.blocks.free(slot)
        self.adapters.release(slot)
        self.slots.give_back(slot)


def _spare_hashes(sequence: Sequence) -> None:
    """For one that waits. Each of many choices would keep its own of the same prompt."""
    if sequence.swapped is None and len(sequence.request.sequences) > 1:
        sequence.hashes = None

"""Speculators for test engines, and the drafters' toy models."""

import itertools
from dataclasses import dataclass
from functools import partial

from hypothesis import strategies as st

from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.scheduler.spec_decode.draft_model import CatchUp, ModelDrafter
from ebbtide.scheduler.spec_decode.mtp import MtpDrafter
from ebbtide.scheduler.spec_decode.ngrams import NgramDrafter
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.types.drafts import DraftModelShape
from tests.scheduler.toy import VOCAB_SIZE, Toy, ToyRunner, digest, erratic_times


@dataclass
class Drafting:
    method: str
    max_draft: int = 4
    adaptive: bool = False
    shortest_ngram: int = 1
    wrong_one_in: int = 0  # of a draft model's guesses; 0 is never
    draft_budget: int = 512
    draft_context: int = 1 << 20

    def speculator(self, blocks, overlaps, draft_runner, vocab_size, clock=None, settings=None):
        """By the default clock a step takes a second whatever its rows, so runs repeat."""
        if self.method == "ngram":
            drafter = NgramDrafter(blocks.tables.tokens, self.max_draft, self.shortest_ngram, 8)
        else:
            shape = DraftModelShape(self.draft_context, self.draft_budget, vocab_size, False, 0.05)
            draft_clock = clock or itertools.count(step=0.05).__next__
            kind = MtpDrafter if self.method == "mtp" else ModelDrafter
            if kind is ModelDrafter and settings and (times := erratic_times(settings)):
                kind = partial(kind, catch_up=CatchUp(times, settings.target_step_seconds))
            drafter = kind(draft_runner, blocks, shape, self.max_draft, draft_clock)
        clock = clock or itertools.count().__next__
        return Speculator(
            drafter, self.max_draft, adaptive=self.adaptive, overlaps=overlaps, clock=clock
        )


def any_drafting(methods=("draft_model", "ngram")):
    drafting = st.builds(
        Drafting,
        method=st.sampled_from(methods),
        max_draft=st.sampled_from([4, 1, 20]),
        adaptive=st.booleans(),
        shortest_ngram=st.integers(1, 2),
        wrong_one_in=st.sampled_from([4, 0]),
        draft_budget=st.sampled_from([512, 16]),
        draft_context=st.sampled_from([1 << 20, 70]),
    )
    return st.one_of(drafting, st.none(), drafting)


class Fallible:
    """A runner, but for some of its draws."""

    def __init__(self, runner, wrong_one_in):
        self.runner = runner
        self.wrong_one_in = wrong_one_in
        self.num_passes = 0

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def collect(self):
        result = self.runner.collect()
        self.num_passes += 1
        if self.wrong_one_in:
            for row, token in enumerate(result.token_ids.tolist()):
                if digest(self.num_passes, row, token) % self.wrong_one_in == 0:
                    result.token_ids[row] = (token + 1) % VOCAB_SIZE
        return result


class DraftingToy(Toy):
    """A draft model's blocks come out of the target's room, with only a few to spare."""

    def __init__(self, drafting, clock=None, **options):
        self.drafting = drafting
        self.clock = clock
        self.draft_runner = None
        super().__init__(**options)

    def make_blocks(self, num_blocks, specs, store, **options):
        method = self.drafting and self.drafting.method
        if method == "mtp":
            self.draft_runner = Fallible(self.front, self.drafting.wrong_one_in)
        if method != "draft_model":
            return super().make_blocks(num_blocks, specs, store, **options)
        own_copy = ToyRunner(self.runner.groups, self.runner.block_size, swap_blocks=0)
        self.draft_runner = Fallible(own_copy, self.drafting.wrong_one_in)
        num_attention_blocks = len(self.runner.windows) * (num_blocks + 3)
        ledger = Ledger(num_attention_blocks + (self.num_states or 0), background=False)
        pools = [
            PagePool(ledger, PageLayout(1, 1, 1), reserve_bytes=0, simulated=True)
            for _ in 2 * specs
        ]
        own, draft = pools[: len(specs)], pools[len(specs) :]
        return DraftingBlockManager(
            own, specs, store, draft_pools=draft, draft_specs=specs, **options
        )

    def make_speculator(self, blocks):
        return self.drafting and self.drafting.speculator(
            blocks, self.front.overlaps, self.draft_runner, VOCAB_SIZE, self.clock, self.settings
        )

    @property
    def counts(self):
        return self.engine.stats().drafts

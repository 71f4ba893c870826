"""The whole engine through the CUDA backend, with graphs and overlap, against transformers."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.backends.interface import StepShape
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.request import PROMPT, EngineRequest, ModelLimits
from ebbtide.sampling_params import SamplingParams
from ebbtide.scheduler.spec_decode.ngrams import NgramDrafter
from ebbtide.scheduler.spec_decode.speculator import Speculator
from tests.backends.cuda.rig import (
    BLOCKS_PER_PAGE,
    DEVICE,
    PRECISE,
    TOLERANCE,
    CountingCapturer,
    model_of,
    nan_layers,
)
from tests.checkpoints import write_checkpoint
from tests.scores import read_scores

pytestmark = pytest.mark.usefixtures("little_padding")

SHAPE = StepShape(max_tokens=32, max_slots=3, block_size=16, max_top_logprobs=2)
CONTEXT = 80
TEXT = np.random.default_rng(1).integers(3, 300, size=CONTEXT, dtype=np.int32)


class CopyingStore(NullStore):
    def __init__(self, layers):
        super().__init__(0)
        self._layers = layers

    def copy(self, group, sources, targets):
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            for layer in self._layers[group]:
                layer[divmod(target, BLOCKS_PER_PAGE)] = layer[divmod(source, BLOCKS_PER_PAGE)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer with a window and one without, so that there are two block tables."""
    return write_checkpoint(
        tmp_path_factory.mktemp("ministral"),
        num_key_value_heads=1,
        sliding_window=21,
        layer_types=["sliding_attention", "full_attention"],
    )


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


class Served:
    def __init__(self, folder, reference, num_blocks, max_draft=0):
        model = model_of(folder)
        self._reference = reference
        self.capturer = CountingCapturer()
        runner = CudaRunner(
            model, SHAPE, device=DEVICE, dtype=PRECISE, new_capturer=lambda: self.capturer
        )
        layers = nan_layers(runner, model.cache_specs, num_blocks=16)
        runner.attach_cache(layers, CONTEXT)
        runner.load_weights()
        blocks = BlockManager.simulated(
            num_blocks,
            block_size=SHAPE.block_size,
            max_slots=SHAPE.max_slots,
            max_model_len=CONTEXT,
            specs=model.cache_specs,
            store=CopyingStore(layers),
        )
        self.speculator = None
        if max_draft:
            drafter = NgramDrafter(blocks.tables.tokens, max_draft, 1, 3)
            self.speculator = Speculator(drafter, max_draft, adaptive=False, overlaps=True)
        settings = SchedulerSettings(
            max_num_seqs=SHAPE.max_slots, max_num_batched_tokens=SHAPE.max_tokens
        )
        limits = ModelLimits(CONTEXT, model.vocab_size, SHAPE.max_slots, SHAPE.max_top_logprobs)
        self.engine = Engine(runner, blocks, settings, limits, speculator=self.speculator)

    def check(self, *requests):
        """Runs them together. Each is a prompt and its settings, which are greedy by default."""
        defaults = {"temperature": 0, "logprobs": 2}
        requests = [(prompt, SamplingParams(**defaults | more)) for prompt, more in requests]
        for number, (prompt, params) in enumerate(requests):
            self.engine.add(EngineRequest(number, prompt, params))
        drawn, scores = defaultdict(list), defaultdict(list)
        while self.engine.has_work:
            step = self.engine.step()
            for each in step.scores:
                params = requests[each.request_id][1]
                scores[each.request_id, each.choice] += read_scores(each, params)
            for index, key in enumerate(zip(step.request_ids, step.choices, strict=True)):
                drawn[key].append(int(step.token_ids[index]))
        for number, (prompt, params) in enumerate(requests):
            for choice in range(params.n):
                scored = list(zip(drawn[number, choice], scores[number, choice], strict=True))
                self._check_choice(prompt, params, scored, scores[number, PROMPT])

    def _check_choice(self, prompt, params, drawn, prompt_scores):
        assert len(drawn) == params.max_tokens
        tokens = [*prompt.tolist(), *(token for token, _ in drawn)]
        with torch.no_grad():
            logprobs = self._reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
        scores = [score for _, score in drawn]
        if params.prompt_logprobs is not None:
            scores = prompt_scores + scores
            assert len(scores) == len(tokens) - 1
        for position, score in enumerate(scores, start=len(tokens) - len(scores)):
            row = logprobs[position - 1]
            assert score.logprob == pytest.approx(row[tokens[position]], abs=TOLERANCE)
            best = np.sort(row)[::-1][: len(score.top_logprobs)]
            np.testing.assert_allclose(score.top_logprobs, best, atol=TOLERANCE)
            if position >= len(prompt) and params.temperature == 0:
                uses = np.bincount(tokens[len(prompt) : position], minlength=len(row))
                row = row - params.frequency_penalty * uses
                allowed = row[params.allowed_token_ids or slice(None)]
                assert row[tokens[position]] >= allowed.max() - TOLERANCE


def test_chunks_choices_scored_prompts_and_prefix_hits(folder, reference):
    served = Served(folder, reference, num_blocks=16)
    served.check(
        (TEXT[:41], {"max_tokens": 4}),
        (TEXT[50:55], {"max_tokens": 3, "prompt_logprobs": 1, "n": 2, "temperature": 1.0}),
    )
    assert served.engine.stats().prefix_cache_hits == 0
    served.check((np.concatenate([TEXT[:36], TEXT[:3]]), {"max_tokens": 2}))
    stats = served.engine.stats()
    assert stats.prefix_cache_hits == 32
    assert 0 < served.capturer.num_replays < stats.num_steps


def test_preempted_requests_go_on_with_their_penalties(folder, reference):
    served = Served(folder, reference, num_blocks=3)
    settings = {"max_tokens": 6, "frequency_penalty": 2.0, "allowed_token_ids": [5, 6, 7]}
    served.check((TEXT[:14], settings), (TEXT[20:34], settings), (TEXT[40:54], settings))
    assert served.engine.stats().num_preemptions > 0


def test_drafts_are_accepted_and_rejected(folder, reference):
    served = Served(folder, reference, num_blocks=16, max_draft=3)
    settings = {"max_tokens": 12, "frequency_penalty": 0.5, "allowed_token_ids": [5, 6]}
    served.check((np.array([5, 6, 6, 5, 5, 5, 6, 5, 6, 6, 6], np.int32), settings))
    counts = served.speculator.counts
    assert 0 < counts.num_accepted_tokens < counts.num_draft_tokens

"""Recurrent state in the whole engine: checkpoints, forks, swap, drafts, MTP and the disk tier."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.cuda.block_store import CudaBlockStore
from ebbtide.backends.interface import StepShape
from ebbtide.config.model import ModelSettings
from ebbtide.kv_cache import disk_tier
from ebbtide.models.build import build_model
from ebbtide.weights.files import locate_model
from tests.backends.cuda.rig import TOLERANCE, CountingCapturer, Rig
from tests.backends.cuda.served import check, greedy
from tests.families import reference_model, save_model
from tests.kv_cache.on_disk import PATIENCE
from tests.models.comparing import their_logprobs
from tests.mtp_heads import ReferenceHead

TEXT = np.random.default_rng(1).integers(3, 300, size=60).tolist()
ONE_HEAD = {"linear_num_value_heads": 1, "linear_num_key_heads": 1, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def head():
    return ReferenceHead("qwen3_5", reference_model("qwen3_5", **ONE_HEAD))


@pytest.fixture(scope="module")
def folder(head, tmp_path_factory):
    return head.save(tmp_path_factory.mktemp("hybrid"))


def stats_of(llm):
    (model,) = llm._client.call("stats").models.values()
    return model.engine


def test_choices_go_on_from_a_checkpoint_in_memory_or_on_disk(head, folder, serve, monkeypatch):
    monkeypatch.setattr(disk_tier, "LEAST_PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(disk_tier, "UNNOTICED_SECONDS", PATIENCE)
    llm, reference = serve(folder, max_num_seqs=2), partial(their_logprobs, head.decoder)
    check(llm.generate(TEXT[:36], greedy(1))[0], reference)
    (output,) = llm.generate(TEXT[:33] + TEXT[:2], greedy(2, n=2, temperature=1.0, seed=0))
    assert output.num_cached_tokens == 32
    check(output, reference)

    llm.sleep()
    llm.wake_up()
    (output,) = llm.generate(TEXT[:34], greedy(1))
    assert output.num_cached_tokens == stats_of(llm).disk_hits == 32
    check(output, reference)


def test_a_swapped_sequence_keeps_its_state(head, folder, serve, monkeypatch):
    groups, swap_in = [], CudaBlockStore.swap_in
    monkeypatch.setattr(
        CudaBlockStore, "swap_in", lambda *args: groups.append(args[1]) or swap_in(*args)
    )
    settings = {"preemption_mode": "swap", "num_gpu_blocks_override": 2, "max_model_len": 31}
    llm = serve(folder, max_num_seqs=2, **settings)
    for output in llm.generate([TEXT[:15], TEXT[20:35]], greedy(3)):
        check(output, partial(their_logprobs, head.decoder))
    assert groups == [0, 1]


def test_an_mtp_heads_drafts_are_accepted_and_rolled_back(head, folder, serve):
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    llm = serve(folder, speculative_config=drafts)
    (output,) = llm.generate(TEXT[:5], greedy(7, allowed_token_ids=[5, 6]))
    check(output, partial(their_logprobs, head.decoder))
    counts = stats_of(llm).drafts
    assert 0 < counts.num_accepted_tokens < counts.num_draft_tokens


@pytest.mark.usefixtures("little_padding")
def test_an_mtp_head_guesses_as_the_reference_does(head, folder):
    """After a prompt, then one step deeper, and then after the first of two drafts."""
    settings, capturer = ModelSettings(str(folder)), CountingCapturer()
    model = build_model(locate_model(settings, True), settings, mtp=True).with_max_drafts(2)
    rig = Rig(model, StepShape(16, 2, 16, 0), 32, new_capturer=lambda: capturer)
    rig.tables.tokens[1] = TEXT[:33]
    hidden = head.hidden_rows(TEXT[:20])
    before = torch.cat([torch.zeros_like(hidden[:1]), hidden])

    def check_guess(position, inputs, replayed=0, **changes):
        batch = rig.batch([Chunk(1, position, 1, num_replayed=replayed)])
        logits = rig.runner.logits_of(replace(batch, is_mtp=True, **changes))
        rows, expected = head(TEXT[: position + 1], inputs[: position + 1])
        np.testing.assert_allclose(logits, expected[-1:], atol=TOLERANCE)
        return rows[-1:]

    rig.step(rig.batch([Chunk(1, 0, 10)]))
    guessed = check_guess(10, before)
    check_guess(11, torch.cat([before[:11], guessed]), states=None)
    rig.step(rig.batch([Chunk(1, 10, 3, 2, num_drafts=2)]))
    check_guess(12, before, replayed=1)
    assert capturer.num_replays == 5


def test_a_model_with_no_attention_at_all_runs(serve, tmp_path):
    theirs = reference_model("lfm2", num_hidden_layers=1, layer_types=["conv"])
    (output,) = serve(save_model(theirs, tmp_path)).generate(TEXT[:4], greedy(2))
    check(output, partial(their_logprobs, theirs))

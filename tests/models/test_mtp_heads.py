"""A checkpoint's multi-token prediction head, against the plain reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.models.speculation import build_for_drafts
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.files import locate_model
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.families import reference_model, save_family
from tests.models.comparing import PROMPT, TOLERANCE
from tests.models.ties import our_ties
from tests.mtp_heads import WITH_HEADS, ReferenceHead, save_with_head

CHUNK = 8
ENDS = range(CHUNK, len(PROMPT) - 1, CHUNK)


def model_of(folder, mtp=True):
    settings = ModelSettings(str(folder))
    return build_model(locate_model(settings, True), settings, mtp=mtp).with_max_drafts(2)


def our_logits(model):
    """After each chunk of the prompt: the model's, and its head's for the next two tokens."""
    rig = Standalone(model, 2, StepShape(CHUNK, 1, 16, 0), len(PROMPT))
    rig.tables.tokens[0, : len(PROMPT)] = PROMPT
    sampler, own, guesses = SamplerSpec(prompt_len=len(PROMPT)), [], []
    for end in ENDS:
        own.append(rig.runner.logits_of(rig.batch([Chunk(0, end - CHUNK, CHUNK, CHUNK)], sampler)))
        if model.mtp_ops:
            first, second = (rig.batch([Chunk(0, at, 1)], sampler) for at in (end, end + 1))
            for batch in (first, replace(second, states=None)):
                guesses.extend(rig.runner.logits_of(replace(batch, is_mtp=True)))
    return np.array(own), np.array(guesses)


def their_guesses(head, hidden_rows):
    """A token goes with the decoder's row before it. One step deeper, it goes with the head's."""
    guesses = []
    for end in ENDS:
        rows, first = head(PROMPT[: end + 1], hidden_rows[: end + 1])
        _, second = head(PROMPT[: end + 2], torch.cat([hidden_rows[: end + 1], rows[-1:]]))
        guesses += [first[-1], second[-1]]
    return torch.stack(guesses)


def distances(ours, theirs):
    """The medians at each depth: rounding may swap two experts whose scores are close."""
    errors = (torch.tensor(ours).log_softmax(-1) - theirs.log_softmax(-1)).abs().mean(-1)
    return errors.view(-1, 2).median(0).values


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_head_guesses_as_the_reference_does_and_leaves_the_models_logits_alone(tmp_path, family):
    head = ReferenceHead(family, reference_model(family))
    own, guesses = our_logits(model_of(head.save(tmp_path)))
    np.testing.assert_array_equal(own, our_logits(model_of(tmp_path, mtp=False))[0])

    # A recurrent state carries a swap of two experts in the decoder to most later positions.
    ours = torch.tensor(np.concatenate(own)).log_softmax(-1).numpy()
    scored = PROMPT[: len(ours) + 1]
    with our_ties(head.decoder, scored, lambda theirs: np.abs(ours - theirs).mean(-1)):
        rows = head.hidden_rows(scored)
    before = torch.cat([torch.zeros_like(rows[:1]), rows[:-1]])
    assert distances(guesses, their_guesses(head, before)).max() < TOLERANCE
    assert distances(guesses, their_guesses(head, rows)).min() > 2 * TOLERANCE
    head.embedding_norm, head.hidden_norm = head.hidden_norm, head.embedding_norm
    assert distances(guesses, their_guesses(head, before)).min() > 2 * TOLERANCE


def test_the_tensors_decide_whether_there_is_a_head_and_without_them_the_config(tmp_path):
    config = save_family(tmp_path, "qwen3_5") / "config.json"

    def has_head(with_weights):
        settings = EngineSettings.from_keywords(str(tmp_path))
        files = locate_model(settings.model, with_weights)
        return bool(build_for_drafts(files, settings)[0].mtp_ops)

    assert not has_head(with_weights=False)
    edit_json(config, mtp_num_hidden_layers=1)  # as when transformers has saved the model again
    assert has_head(with_weights=False)
    assert not has_head(with_weights=True)


def test_a_head_that_is_not_to_draft_need_not_be_whole(tmp_path):
    tensors = read_tensors(save_with_head(tmp_path, "qwen3_5"))
    del tensors["mtp.norm.weight"]
    write_tensors(tmp_path, tensors)
    assert not model_of(tmp_path, mtp=False).mtp_ops
    with pytest.raises(ModelLoadError, match=r"missing tensor mtp\.norm\.weight"):
        model_of(tmp_path)

"""Whole steps of the families that have ops of their own."""

import tempfile

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.weights.files import locate_model
from tests.backends.cuda.rig import Rig
from tests.backends.cuda.variants import BF16, CONTEXT, SHAPE
from tests.families import family_config


def rig_of(family, mtp=False, **changes):
    with tempfile.TemporaryDirectory() as folder:
        family_config(family, **changes).save_pretrained(folder)
        settings = ModelSettings(folder, load_format="dummy")
        model = build_model(locate_model(settings, True), settings, mtp=mtp)
    assert bool(model.mtp_ops) == mtp
    return Rig(model.with_max_drafts(2), SHAPE, CONTEXT, BF16)


def steps_gated_delta_net_with_mtp():
    return rig_of("qwen3_5_moe", mtp=True, mtp_num_hidden_layers=1)


def steps_mamba2():
    return rig_of("nemotron_h")


def steps_short_convolution():
    return rig_of("lfm2")


def steps_latent_attention():
    return rig_of("deepseek_v3")


def steps_layer_inputs():
    return rig_of("gemma4_e")

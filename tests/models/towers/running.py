"""Runs a prompt with two images through `LLM`, and compares its logprobs with transformers'."""

import functools

import numpy as np

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu.encoder.runner import CpuEncoderRunner
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.ops.encoder import EncoderShape
from tests.models.comparing import errors
from tests.vision_checkpoints import (
    IMAGE_TOKEN,
    PLACEHOLDERS,
    kind_of,
    random_image,
    their_image_logprobs,
    vision_model,
)

IMAGES = [random_image(61, 27, seed=1), random_image(22, 47, seed=2)]
TOP = 20
reference = functools.cache(vision_model)


def prompt_of(family):
    image = PLACEHOLDERS[kind_of(family)]
    text = f"Hello, the cat{image} is red, and{image}the world is green and blue"
    return {"prompt": text, "multi_modal_data": {"image": IMAGES}}


def run(model, family, lora_request=None, **settings):
    """Returns all the token ids, and for each but the first a dict of the best logprobs."""
    params = SamplingParams(
        max_tokens=8,
        seed=0,
        ignore_eos=True,
        logprobs=TOP,
        prompt_logprobs=TOP,
        logit_bias={IMAGE_TOKEN: -100},  # transformers would look for a third image
    )
    settings = {"max_num_batched_tokens": 80, "max_num_seqs": 2, "max_model_len": 256, **settings}
    with LLM(str(model), **settings) as llm:
        (result,) = llm.generate(
            [prompt_of(family)], params, use_tqdm=False, lora_request=lora_request
        )
    (output,) = result.outputs
    ids = [*result.prompt_token_ids, *output.token_ids]
    return ids, [*result.prompt_logprobs[1:], *output.logprobs]


def errors_of(result, family, model=None, **keywords):
    """The mean error at each position."""
    token_ids, ours = result
    model = reference(family) if model is None else model
    return errors(ours, their_image_logprobs(model, family, token_ids, IMAGES, **keywords))


def build(model, **settings):
    settings = ModelSettings(str(model), **settings)
    return build_model(fetch_model(settings), settings)


def encode(model, **settings):
    """The rows that its tower makes of one tile of noise."""
    vision = build(model, **settings).vision
    unit, tile_size = vision.config.pixels_per_token, vision.config.tile_size
    shape = (tile_size or 2 * unit, tile_size or 3 * unit, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    rounding = ModelSettings(**settings).rounding
    runner = CpuEncoderRunner(vision.tower, ThreadPool(1), EncoderShape(64, 1), rounding)
    runner.load_weights()
    runner.start(vision.batch_of(pixels))
    return vision.encoded_rows(runner.advance())

"""LoRA adapters on the CUDA backend, against PEFT."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ebbtide import SamplingParams
from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.backends.cuda.kernels import lora
from ebbtide.backends.cuda.linear.adapters import Adapters
from ebbtide.backends.interface import StepShape
from ebbtide.config.engine import EngineSettings
from ebbtide.lora.locate import refer_to
from ebbtide.lora.request import LoRARequest
from ebbtide.models.lora import LoraFitter
from ebbtide.types.step import NO_ADAPTER
from ebbtide.weights.files import locate_model
from tests.adapters import EVERYTHING, write_adapter
from tests.backends.cuda.rig import DEVICE, PRECISE, TOLERANCE, CountingCapturer, Rig, model_of
from tests.backends.cuda.test_quantized import PROMPT, SIZES
from tests.checkpoints import write_checkpoint
from tests.families import load_reference, reference_model, save_model
from tests.lora.test_against_peft import EXPERTS, adapted, projections
from tests.models.comparing import errors, their_logprobs
from tests.quantized_files import quantize

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
    pytest.mark.usefixtures("little_padding"),
]


def fitted_to(base, adapter):
    settings = EngineSettings.from_keywords(base, enable_lora=True)
    fitter = LoraFitter(model_of(base), locate_model(settings.model, with_weights=True), settings)
    return fitter.fit(refer_to("a", str(adapter), settings.model)[0])


@pytest.mark.parametrize(
    ("family", "tables", "config"),
    [
        ("gemma2", ["embed_tokens", "lm_head"], {"rank_pattern": {"v_proj": 20, "up_proj": 3}}),
        ("gpt_oss", [], {"target_parameters": EXPERTS}),  # transposed, interleaved and biased
        ("granite_moe", [], {"target_parameters": EXPERTS}),  # with multipliers
    ],
)
def test_a_graph_serves_adapters_that_are_loaded_after_it(family, tables, config, tmp_path):
    """Two adapters and none, in one step of prompts and in one of decodes."""
    base, capturer = save_model(reference_model(family), tmp_path / "base"), CountingCapturer()
    shape = StepShape(max_tokens=8, max_slots=3, block_size=16, max_top_logprobs=0)
    rig = Rig(model_of(base), shape, 16, enable_lora=True, new_capturer=lambda: capturer)
    everything = {"target_modules": [*projections(load_reference(base)), *tables], **config}
    references, memories = [load_reference(base)], []
    for number, own in enumerate([everything, {"target_modules": ["o_proj"], "r": 1}]):
        references.append(adapted(load_reference(base), tmp_path / str(number), **own))
        memories.append(rig.runner.adapters.pack(fitted_to(base, tmp_path / str(number)), DEVICE))
        rig.runner.adapters.addresses[number] = memories[-1].data_ptr()

    rig.tables.tokens[:, :3] = PROMPT[:3]
    numbers, logits = np.array([NO_ADAPTER, 0, 1], np.int32), []
    for start, count in (0, 2), (2, 1):
        batch = rig.batch([Chunk(slot, start, count) for slot in range(3)])
        logits.append(rig.runner.logits_of(replace(batch, adapters=numbers)))
    assert capturer.num_replays == 2
    with torch.no_grad():
        expected = [each(torch.tensor([PROMPT[:3]])).logits[0, 1:].numpy() for each in references]
    assert np.abs(np.stack(logits, 1) - expected).max() < TOLERANCE
    assert min(np.abs(each - expected[0]).max() for each in expected[1:]) > 0.1


def test_rows_in_several_tiles_splits_and_slabs_get_their_own_adapters(tmp_path, monkeypatch):
    for name, value in {
        "_LEAST_SPLIT_INPUTS": 32,
        "_SHRINK_INPUTS": 16,
        "_SHRUNK_ROWS": 32,
    }.items():
        monkeypatch.setattr(lora, name, value)
    base = write_checkpoint(tmp_path / "base", **SIZES)
    adapters, addresses, products, memories = Adapters(model_of(base), PRECISE), [0], [0], []
    for rank in (3, 40):
        folder = write_adapter(tmp_path / str(rank), base, rank, modules=".*up_proj", lora_alpha=5)
        fitted = fitted_to(base, folder)
        memories.append(adapters.pack(fitted, DEVICE))
        addresses.append(memories[-1].data_ptr())
        (own,) = fitted.modules.values()
        a, b = (torch.tensor(each.read_floats(0, 1000)).double() for each in (own.a, own.b))
        products.append(torch.nn.functional.pad(5 / rank * (b @ a).T, (128, 0)))
    chosen = np.random.default_rng(0).integers(3, size=21)
    x, sums = torch.randn(21, 64).to(DEVICE, PRECISE), torch.ones(21, 256, device=DEVICE)
    rows = lora.Adapted(torch.tensor(addresses, device=DEVICE)[chosen], matrix=3)
    lora.add_adapters(x, sums, rows, scale=2)
    for row, (inputs, own) in enumerate(zip(x.double().cpu(), chosen, strict=True)):
        expected = 1 + 2 * inputs @ products[own] if own else torch.ones(256)
        np.testing.assert_allclose(sums[row].cpu(), expected, atol=TOLERANCE)


def test_the_engine_adapts_a_quantised_model_also_after_sleep(serve, tmp_path):
    base = quantize(write_checkpoint(tmp_path / "base", **SIZES), "mixed", tmp_path / "twin")
    theirs = adapted(load_reference(tmp_path / "twin"), tmp_path / "adapter")
    params, prompt = SamplingParams(max_tokens=1, prompt_logprobs=3), PROMPT[:6]
    llm = serve(base, enable_lora=True, max_num_seqs=2, max_num_batched_tokens=16)
    adapters = [LoRARequest("a", 1, tmp_path / "adapter"), None]
    own, plain = llm.generate([prompt] * 2, params, lora_request=adapters, use_tqdm=False)
    llm.sleep()
    llm.wake_up()
    (again,) = llm.generate([prompt], params, lora_request=adapters[0], use_tqdm=False)
    for result in own, again:
        assert errors(result.prompt_logprobs[1:], their_logprobs(theirs, prompt)).mean() < 0.005
    assert errors(plain.prompt_logprobs[1:], their_logprobs(theirs, prompt)).mean() > 0.05
    with theirs.disable_adapter():
        assert errors(plain.prompt_logprobs[1:], their_logprobs(theirs, prompt)).mean() < 0.005


@pytest.mark.parametrize("rank", [1, 16, 17])
def test_the_room_for_a_rank_holds_an_adapter_of_every_matrix(rank, tmp_path):
    base = write_checkpoint(tmp_path / "base", **SIZES)
    fitted = fitted_to(base, write_adapter(tmp_path / "adapter", base, rank, modules=EVERYTHING))
    adapters = Adapters(model_of(base), PRECISE)
    assert adapters.pack(fitted, DEVICE).numel() == adapters.bytes_at_rank(rank)

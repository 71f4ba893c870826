"""Adapters that PEFT has made and saved give PEFT's logprobs."""

from functools import partial

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from ebbtide import LLM, ModelLoadError, SamplingParams
from ebbtide.lora.request import LoRARequest
from tests.adapters import CONFIG, WEIGHTS
from tests.checkpoints import TOKENIZER_SIZE, edit_json
from tests.families import FAMILIES, load_reference, reference_model, save_model
from tests.gguf_files import convert, write_gguf
from tests.listed_gguf_files import converted_by_list
from tests.models.comparing import PROMPT, TOLERANCE, errors, their_logprobs
from tests.models.ties import logprobs_with_our_ties
from tests.quantized_files import quantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

SMALL = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 128}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TEXT = "The tide went out at noon, and the boats of Little Wenlow lay on the mud until evening."


def projections(model):
    """All that transformers calls as a linear layer, but for the output head."""
    left_out = ["lm_head", "kv_b_proj"]
    if model.config.model_type in ("nemotron_h", "granitemoehybrid"):
        left_out += ["mixer.out_proj"]  # PEFT refuses it
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(tuple(left_out))
    ]


def adapted(model, folder, **config):
    """Gives `model` a random adapter, and saves that in `folder`."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": projections(model)} | config
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            parameter.data = torch.randn_like(parameter) * 0.08
    model.save_pretrained(folder)
    return model.eval()


def our_logprobs(base, adapter, prompt=PROMPT, top=TOKENIZER_SIZE, **settings):
    """The token ids, their logprobs with the adapter, and the prompt's without, from one batch."""
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=top, prompt_logprobs=top)
    with LLM(base, enable_lora=True, max_logprobs=top, **SMALL, **settings) as llm:
        adapters = [LoRARequest("a", 1, adapter), None]
        own, plain = llm.generate([prompt] * 2, params, lora_request=adapters, use_tqdm=False)
    (output,) = own.outputs
    scores = [*own.prompt_logprobs[1:], *output.logprobs]
    return [*prompt, *output.token_ids], scores, plain.prompt_logprobs[1:]


def check(theirs, base, adapter, tolerance=TOLERANCE, **settings):
    """By medians, since a token whose experts are nearly tied may get others."""
    token_ids, ours, plain = our_logprobs(base, adapter, **settings)
    expected = logprobs_with_our_ties(theirs, token_ids, partial(errors, ours))
    assert np.median(errors(ours, expected)) < tolerance
    assert np.median(errors(plain, expected[: len(plain)])) > 3 * tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_every_projection_of_each_family(family, tmp_path):
    model = reference_model(family)
    base = save_model(model, tmp_path / "base")
    check(adapted(model, tmp_path / "adapter"), base, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"use_rslora": True, "r": 9, "lora_alpha": 3}),
        ("llama", {"r": 1, "lora_alpha": 4, "target_modules": ["v_proj", "up_proj"]}),
        (
            "llama",
            {"rank_pattern": {r"layers\.[0-9]\.mlp\..*": 20, "up_proj": 3, "v_proj": 2}}
            | {"alpha_pattern": {"^model.layers.0.self_attn.o_proj": 20, "mlp.down_proj": -9}},
        ),
        ("llama", {"target_modules": ["lm_head"], "lora_alpha": 16}),
        ("gemma2", {"target_modules": ["embed_tokens"], "lora_alpha": 24}),  # scaled, and tied
        ("qwen3", {"target_modules": ["lm_head"], "lora_alpha": 16}),  # tied
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS, "lora_alpha": 40}),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:], "lora_alpha": 80}),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[:1], "lora_alpha": 40}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_parameters": EXPERTS, "lora_alpha": 10}),  # transposed and interleaved
        ("qwen3_next", {"target_parameters": EXPERTS}),
        ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("granite_moe", {"target_parameters": EXPERTS, "lora_alpha": 10}),
    ],
)
def test_ranks_scales_embeddings_and_experts(family, config, tmp_path):
    model = reference_model(family)
    base = save_model(model, tmp_path / "base")
    check(adapted(model, tmp_path / "adapter", **config), base, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "stacks", "release", "is_swapped"),
    [
        ("qwen3_moe", EXPERTS, "0.18.1", True),
        ("gpt_oss", EXPERTS, "0.19.0", True),
        # Square, so that only the release tells.
        ("mixtral", EXPERTS[1:], None, True),
        ("mixtral", EXPERTS[1:], "0.19.1", False),
        ("gpt_oss", EXPERTS[1:], "0.18.1", False),
        ("gpt_oss", EXPERTS[1:], "0.19.0", True),
    ],
)
def test_stacks_of_experts_as_older_releases_saved_them(
    family, stacks, release, is_swapped, tmp_path
):
    model = reference_model(family)
    if len(stacks) == 1:
        model = reference_model(family, intermediate_size=model.config.hidden_size)
    base, folder = save_model(model, tmp_path / "base"), tmp_path / "adapter"
    theirs = adapted(model, folder, target_modules=[], target_parameters=stacks, lora_alpha=40)
    edit_json(folder / CONFIG, peft_version=release)
    tensors = load_file(folder / WEIGHTS)
    for name in [each for each in tensors if "lora_A" in each and is_swapped]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.reshape(len(b), 4, -1).T.reshape(len(a), -1).copy()
        tensors[other] = a.reshape(-1, 4, a.shape[1]).T.reshape(-1, len(a)).copy()
    save_file(tensors, folder / WEIGHTS)
    check(theirs, base, folder)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "qwen3_5", "gemma4_e", "muse_glimmer"])
def test_a_gguf_base_takes_the_adapter_of_its_source(family, tmp_path):
    """llama.cpp's converter reorders Llama's queries and keys, and Qwen3.5's value heads."""
    model, path = reference_model(family, num_heads=8), tmp_path / "base.gguf"
    source = save_model(model, tmp_path / "source")
    if family in ("gemma4_e", "muse_glimmer"):
        write_gguf(path, *converted_by_list(source), Type.BF16)
    else:
        convert(source, path, Type.BF16)
    check(adapted(model, tmp_path / "adapter"), path, tmp_path / "adapter")


@pytest.mark.parametrize("number_format", ["int8", "int4", Type.Q8_0, Type.Q5_1], ids=str)
def test_a_quantized_base_is_as_near_to_peft_as_it_is_to_transformers(number_format, tmp_path):
    model = reference_model("llama", num_heads=8)
    base = source = save_model(model, tmp_path / "source")
    settings = {"quantization": number_format} if isinstance(number_format, str) else {}
    if not settings:
        base = convert(source, tmp_path / "base.gguf", number_format)
    theirs = adapted(model, tmp_path / "adapter", lora_alpha=10)
    token_ids, ours, plain = our_logprobs(base, tmp_path / "adapter", **settings)
    expected = their_logprobs(theirs, token_ids)
    of_rounding = errors(plain, their_logprobs(load_reference(source), PROMPT)).mean()
    assert errors(ours, expected).mean() < 1.5 * of_rounding
    assert errors(plain, expected[: len(plain)]).mean() > 2.5 * of_rounding


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", each) for each in ("fp8 by block", "awq", "gptq in many orders", "mixed")),
        *(("qwen3_moe", each) for each in ("gptq in order", "nvfp4")),
    ],
)
def test_a_quantised_checkpoint_takes_the_adapter_of_its_dequantised_model(
    family, scheme, tmp_path
):
    """With activation order, the base's inputs are sorted and the adapter's are not."""
    has_experts = family == "qwen3_moe"
    # Every token takes every expert. Rounded activations would choose others now and then.
    routing = {"num_experts": 3, "num_experts_per_tok": 3} if has_experts else {}
    base = save_model(reference_model(family, num_heads=8, **routing), tmp_path / "base")
    quantize(base, scheme, twin := tmp_path / "twin")
    experts = {"target_parameters": EXPERTS} if has_experts else {}
    theirs = adapted(load_reference(twin), tmp_path / "adapter", lora_alpha=10, **experts)
    token_ids, ours, plain = our_logprobs(base, tmp_path / "adapter")
    expected = their_logprobs(theirs, token_ids)
    with theirs.disable_adapter():
        of_rounding = np.median(errors(plain, their_logprobs(theirs, PROMPT)))
    assert np.median(errors(ours, expected)) < 1.5 * of_rounding
    assert np.median(errors(plain, expected[: len(plain)])) > 3 * of_rounding


def test_two_ranks_each_take_their_part(tmp_path):
    model = reference_model("qwen3_next", num_heads=8)
    base = save_model(model, tmp_path / "base")
    modules = [*projections(model), "lm_head", "embed_tokens"]
    theirs = adapted(model, tmp_path / "adapter", target_modules=modules, target_parameters=EXPERTS)
    check(theirs, base, tmp_path / "adapter", tensor_parallel_size=2)


def test_the_matrix_that_latent_attention_absorbs_is_refused_by_name(tmp_path):
    model = reference_model("deepseek_v3")
    base = save_model(model, tmp_path / "base")
    adapted(model, tmp_path / "adapter", target_modules=["kv_b_proj", "o_proj"])
    with pytest.raises(ModelLoadError, match=r"kv_b_proj.*cannot be adapted"):
        our_logprobs(base, tmp_path / "adapter")


def test_an_adapter_trained_on_smollm2(smol_135m, tmp_path):
    token_ids = AutoTokenizer.from_pretrained(smol_135m).encode(TEXT)
    model = AutoModelForCausalLM.from_pretrained(smol_135m, dtype=torch.float32)
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(3):
        model(torch.tensor([token_ids]), labels=torch.tensor([token_ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    all_ids, ours, plain = our_logprobs(smol_135m, tmp_path, token_ids, top=10)
    expected = their_logprobs(model.eval(), all_ids)
    error, without = errors(ours, expected).mean(), errors(plain, expected[: len(plain)]).mean()
    print(f"A logprob is {error:.4f} from PEFT's, and {without:.2f} without the adapter.")
    assert error < TOLERANCE < 0.3 < without

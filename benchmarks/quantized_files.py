"""Makes quantised checkpoints with each scheme's own library, and compares Ebbtide on them.

The reference is transformers in float32, with the weights that the library itself dequantises.
It needs compressed-tensors, nvidia-modelopt, autoawq and gptqmodel, which run on a CPU:

    python -m benchmarks.quantized_files HuggingFaceTB/SmolLM2-135M-Instruct --text wiki.test.txt
"""

import argparse
import copy
import json
import math
import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.tensor_parallel import Ranks, mean_kl

CHUNK = 512


def linears(model):
    found = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    found.pop("lm_head", None)
    return found


def save(model, folder, quantized, config):
    """`quantized` has the tensors that take the place of each module's weight."""
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    del model.config.quantization_config
    tensors = {name: each.data.bfloat16() for name, each in model.named_parameters()}
    for name, parts in quantized.items():
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": each.contiguous() for part, each in parts.items()}
    save_file(tensors, Path(folder) / "model.safetensors")


# Each of these writes a checkpoint, and returns the dequantised weights by module.


def transformers_fp8(model, folder, block):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["lm_head"])
    owner = SimpleNamespace(quantization_config=config)
    quantized, restored = {}, {}
    for name, module in linears(model).items():
        made = Fp8Quantize(owner).convert({"x.weight": module.weight.data})
        quantized[name] = {key.removeprefix("x."): each for key, each in made.items()}
        restored[name] = Fp8Dequantize(owner)._dequantize_one(*made.values(), torch.float32)
    save(model, folder, quantized, config.to_dict())
    return restored


def compressed_tensors(model, folder, *groups):
    """Of (targets, the weights' settings), rounded to nearest by the range of each group."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    stated = {f"group_{at}": {"targets": t, "weights": w} for at, (t, w) in enumerate(groups)}
    model = copy.deepcopy(model)
    apply_quantization_config(model, QuantizationConfig(config_groups=stated, ignore=["lm_head"]))
    chosen = {n: m for n, m in linears(model).items() if hasattr(m, "quantization_scheme")}
    for module in chosen.values():
        weight, scale = module.weight.data, module.weight_scale
        rows, columns = scale.shape if scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, weight.shape[0] // rows, columns, -1)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        whole = getattr(module, "weight_global_scale", None)
        if whole is not None:
            whole.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(low, high, module.quantization_scheme.weights, whole)
        scale.data = scales.reshape(scale.shape).to(scale.dtype)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros.reshape(scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight.data for name, module in chosen.items()}


def modelopt(model, folder, preset, mlp_preset=None, side_file_alone=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    for entry in getattr(mtq, mlp_preset)["quant_cfg"] if mlp_preset else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(
                {**entry, "quantizer_name": "*mlp" + entry["quantizer_name"]}
            )
    model = copy.deepcopy(model)
    mtq.quantize(model, config, lambda each: each(torch.arange(3, 35)[None]))
    names = list(linears(model))
    export_hf_checkpoint(model, export_dir=folder)
    if side_file_alone:
        stated = json.loads((folder / "config.json").read_text())
        del stated["quantization_config"]
        (folder / "config.json").write_text(json.dumps(stated))
    stored = load_file(folder / "model.safetensors")
    return {name: _modelopt_weight(stored, name) for name in names}


def _modelopt_weight(stored, name):
    from modelopt.torch.quantization import qtensor

    codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    shape = torch.Size([len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)])
    if (second := stored.get(f"{name}.weight_scale_2")) is not None:
        tensor = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        scale = scale.reshape(-1, 1) if codes.dtype == torch.uint8 else scale
        return kind(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
    tensor = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scale.ndim > 2:
        sizes = {-2: shape[0] // scale.shape[0], -1: shape[1] // scale.shape[2]}
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes=sizes)
    return tensor.dequantize(scale=scale.reshape(-1, 1))


def autoawq(model, folder, group_size):
    from types import SimpleNamespace

    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    quantized, restored = {}, {}
    for name, module in linears(copy.deepcopy(model)).items():
        made = AwqQuantizer.pseudo_quantize_tensor(settings, module.weight.data)
        module.weight.data, scales, zeros = made[0], made[1].T.contiguous(), made[2].T.contiguous()
        packed = WQLinear_GEMM.from_linear(module, 4, group_size, scales=scales, zeros=zeros)
        quantized[name] = packed.state_dict()
        parts = packed.qweight, packed.qzeros, packed.scales.float()
        restored[name] = dequantize_gemm(*parts, 4, group_size).T
    config = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    save(model, folder, quantized, {"quant_method": "awq", **config})
    return restored


def gptqmodel(model, folder, **settings):
    """GPTQ itself, calibrated on random tokens."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, model = QuantizeConfig(**settings), copy.deepcopy(model)
    inputs, quantized, restored = {}, {}, {}
    for name, module in linears(model).items():
        module.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0]}))
    model.model(torch.randint(model.config.vocab_size, (4, 128)))
    for name, module in linears(model).items():
        solver = GPTQ(module, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(inputs.pop(name), None)
        weight, scales, zeros, groups, *_ = solver.quantize()
        module.weight.data = weight
        sizes = {"in_features": module.in_features, "out_features": module.out_features}
        keys = {key: getattr(config, key) for key in ("bits", "group_size", "sym", "desc_act")}
        packed = TorchLinear(**keys, **sizes, bias=False, pack_dtype=torch.int32)
        packed.pack_original(module, scales, zeros, groups)
        restored[name] = packed.dequantize_weight().T.float()
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        parts = ("qweight", "qzeros", "scales", "g_idx")
        quantized[name] = {part: getattr(packed, part) for part in parts}
    save(model, folder, quantized, json.loads(json.dumps(config.to_dict(), default=str)))
    return restored


def _ct(*groups, **weights):
    return lambda model, folder: compressed_tensors(model, folder, *groups, (["Linear"], weights))


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8 = {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
SCHEMES = {
    "fp8-tensor": partial(transformers_fp8, block=None),
    "fp8-block": partial(transformers_fp8, block=(64, 64)),
    "ct-fp8-channel": _ct(**_FP8, strategy="channel"),
    "ct-fp8-block": _ct(**_FP8, strategy="block", block_structure=[32, 64]),
    "ct-int8": _ct(num_bits=8, strategy="channel"),
    "ct-int8-asym": _ct(num_bits=8, strategy="group", group_size=32, symmetric=False),
    "ct-int4": _ct(**_INT4),
    "ct-int4-asym": _ct(**_INT4, symmetric=False),
    "ct-nvfp4": _ct(**_NVFP4),
    "ct-mxfp4": _ct(**_FP4, strategy="group", group_size=32, scale_dtype=torch.uint8),
    "ct-mixed": _ct((["re:.*(gate|down)_proj"], _NVFP4), (["re:.*k_proj"], _INT4), **_FP8),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG", side_file_alone=True),
    "modelopt-fp8-channel": partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-mxfp4": partial(modelopt, preset="MXFP4_DEFAULT_CFG"),
    "modelopt-mxfp8": partial(modelopt, preset="MXFP8_DEFAULT_CFG"),
    "modelopt-mixed": partial(modelopt, preset="FP8_DEFAULT_CFG", mlp_preset="NVFP4_DEFAULT_CFG"),
    "awq": partial(autoawq, group_size=64),
    "gptq": partial(gptqmodel, bits=4, group_size=128, sym=True, desc_act=False),
    "gptq-order": partial(gptqmodel, bits=4, group_size=64, sym=False, desc_act=True),
    "gptq-v2": partial(gptqmodel, bits=4, group_size=32, sym=False, format="gptq_v2"),
    "gptq-8": partial(gptqmodel, bits=8, group_size=128, sym=False, desc_act=True),
}


def divergence(reference, folder, chunks):
    """The mean KL divergence from `reference`, and how often the best tokens agree."""
    divergences, agreements = [], []
    with closing(Ranks(1)) as ranks:
        for chunk in chunks:
            theirs = reference(torch.tensor([chunk])).logits[0].log_softmax(-1).numpy()
            ours = ranks.logprobs(folder, chunk, quantization_cache_dir="off")
            divergences.append(mean_kl(theirs, ours))
            agreements.append(np.mean(theirs.argmax(1) == ours.argmax(1)))
    return np.mean(divergences), np.mean(agreements)


def write_samples(model, folder):
    """For the tests: a few outputs of one matrix in each scheme, and their dequantised products."""
    module, num_rows = "model.layers.0.mlp.down_proj", 16
    inputs = torch.randn(model.config.intermediate_size, 4)
    tensors, configs = {"inputs": inputs}, {}
    for name, make in SCHEMES.items():
        with tempfile.TemporaryDirectory() as scratch:
            restored = make(model, made := Path(scratch))[module].float()
            stated = json.loads((made / "config.json").read_text()).get("quantization_config")
            configs[name] = stated or json.loads((made / "hf_quant_config.json").read_text())
            configs[name].pop("meta", None)
            for key, tensor in load_file(made / "model.safetensors").items():
                if key.startswith(module):
                    tensors[f"{name}/{key}"] = _first_outputs(key, tensor, num_rows / len(restored))
        tensors[f"{name}/products"] = restored[:num_rows] @ inputs
    save_file(tensors, folder / "samples.safetensors")
    lines = (f"{json.dumps(name)}: {json.dumps(config)}" for name, config in configs.items())
    (folder / "samples.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _first_outputs(key, tensor, share):
    if tensor.ndim > 0 and not key.endswith(("g_idx", "weight_shape")):
        axis = int(key.endswith(("qweight", "qzeros", "scales")))
        tensor = tensor.narrow(axis, 0, math.ceil(share * tensor.shape[axis]))
    return tensor.contiguous().clone()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: random tokens")
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CHUNK} tokens")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--samples", type=Path, help="only write the tests' samples to this folder")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if args.samples:
        return write_samples(model, args.samples)
    tokens = torch.randint(model.config.vocab_size, (args.chunks * CHUNK,)).tolist()
    if args.text:
        text = args.text.read_text()[: 16 * args.chunks * CHUNK]
        tokens = AutoTokenizer.from_pretrained(source).encode(text)
    chunks = [tokens[at * CHUNK : (at + 1) * CHUNK] for at in range(args.chunks)]
    for name in args.schemes:
        folder = args.keep / name if args.keep else Path(tempfile.mkdtemp())
        restored, reference = SCHEMES[name](model, folder), copy.deepcopy(model)
        for module, weight in restored.items():
            reference.get_submodule(module).weight.data = weight.float().contiguous()
        kl, agreement = divergence(reference, folder, chunks)
        print(f"{name}: KL {kl:.5f}, the same best token at {agreement:.1%}", flush=True)
        if not args.keep:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()

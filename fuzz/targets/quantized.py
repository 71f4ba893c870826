"""Quantised safetensors: their configs, and the tensors of each scheme."""

import contextlib
import zlib

import numpy as np
from safetensors.numpy import save

from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.ops.weights import Linear
from ebbtide.weights.dummy import DummyCheckpoint
from ebbtide.weights.quantization.checkpoint import QuantizedCheckpoint
from ebbtide.weights.quantization.registry import read_quantization
from ebbtide.weights.quantization.stand_ins import StandInCheckpoint
from ebbtide.weights.views import columns_of
from fuzz.target import NotAnInputError, Target, as_object, as_seeds
from fuzz.targets.checkpoints import write_input
from tests.quantized_files import SCHEMES, quantized_tensors

_SOURCES = ["weights/quantization/*.py"]
_NAME, _SHAPE = "model.layers.0.mlp.down_proj.weight", (8, 64)
_LISTS = ["model.layers.*.self_attn", r"re:.*\.gate$", "mtp*"]
_MORE_CONFIGS = (
    SCHEMES["gptq"][0] | {"dynamic": {"-:.*attn": {}, "+:.*mlp": {"group_size": 64}}},
    {
        "quantization": {
            "quant_algo": "MIXED_PRECISION",
            "exclude_modules": _LISTS,
            "quantized_layers": {"model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16}},
        }
    },
)


@contextlib.contextmanager
def quantization_config(folder):
    """It is tried on dummy weights, and on the tensors of one of the schemes."""
    paths = []
    for index, scheme in enumerate(SCHEMES):
        paths.append(folder / f"{index}.safetensors")
        write_input(paths[-1], _file(scheme))
    configs = [config for config, _ in SCHEMES.values()]
    seeds, dummy = as_seeds(*configs, *_MORE_CONFIGS), DummyCheckpoint(0)

    def parse(data):
        config = read_quantization("model", {"quantization_config": as_object(data)})
        if config is None:
            return
        _load(StandInCheckpoint(dummy, config))
        if data not in seeds:
            _load(QuantizedCheckpoint("model", [paths[zlib.crc32(data) % len(paths)]], config))

    yield Target(parse, seeds, _SOURCES)


@contextlib.contextmanager
def quantized_weights(folder):
    """The input is a byte that picks the scheme, and then a safetensors file."""
    configs = [
        read_quantization("m", {"quantization_config": each}) for each, _ in SCHEMES.values()
    ]

    def parse(data):
        if not data:
            raise NotAnInputError("empty")
        write_input(path := folder / "model.safetensors", data[1:])
        _load(QuantizedCheckpoint("model", [path], configs[data[0] % len(configs)]))

    yield Target(parse, [bytes([at]) + _file(each) for at, each in enumerate(SCHEMES)], _SOURCES)


def _file(scheme):
    weight = np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    return save(quantized_tensors({_NAME: weight}, scheme)[0])


def _load(checkpoint):
    """The whole matrix, and a rank's half of it."""
    matrix = checkpoint.take(_NAME, *_SHAPE)
    checkpoint.finish()
    weights = PackedWeights(choose_kernels(), num_threads=1)
    for part in (matrix, columns_of(matrix, 32, 64)):
        weights.add(Linear((part,)))
    weights.load()
    weights.unload()

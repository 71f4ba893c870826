"""Writes GGUF files for measuring speed, in seconds. Runs in llama.cpp's environment.

random_gguf.py LLAMA_CPP_FOLDER TARGET_STEM TYPE,TYPE [the converter's arguments, without --outfile]

The converter gives the metadata, the names and the vectors, and a dry run of the quantiser gives
each matrix its type. A matrix is then filled with one run of random blocks, over and over.
"""

import ctypes
import functools
import math
import os
import re
import sys
import tempfile
from dataclasses import dataclass

from convert_random import convert  # first, since it finds llama.cpp's own gguf package

# isort: split
import gguf
import llama_cpp as llama
import numpy as np
from conversion.qwen import Qwen3_5TextModel

# It would merge matrices that share an input, and ik_llama.cpp cannot load those.
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()

LEAST_MATRIX_SIDE = 64
RUN_WEIGHTS = 256 * 4099  # a prime number of blocks, so that few rows are alike


@dataclass
class Matrix:
    """Stands in for an array. Without a `deviation` it leaves a hole in the file."""

    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    deviation: float | None = None

    @property
    def nbytes(self):
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def tofile(self, file):
        if self.deviation is None:
            file.truncate(file.seek(self.nbytes, os.SEEK_CUR))
            return
        run = random_blocks(self.type, self.deviation)
        run = np.roll(run, RANDOM.integers(len(run)), axis=0).reshape(-1)
        for start in range(0, self.nbytes, len(run)):
            file.write(run[: self.nbytes - start])


RANDOM = np.random.default_rng(0)


@functools.cache
def random_blocks(kind, deviation):
    """[rows of 256 weights, their bytes], from llama.cpp's own quantiser."""
    values = RANDOM.standard_normal(RUN_WEIGHTS, np.float32) * np.float32(deviation)
    num_rows = RUN_WEIGHTS // 256
    blocks = np.empty((num_rows, Matrix((256,), kind).nbytes), np.uint8)
    quantize = llama.llama_cpp._lib.ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3]
    quantize.argtypes += [ctypes.c_void_p]
    quantize(kind, values.ctypes.data, blocks.ctypes.data, 0, num_rows, 256, None)
    return blocks


def converted(arguments):
    """The converter's writer, before it has read any matrix."""
    writers = []
    names = ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file")
    methods = {name: getattr(gguf.GGUFWriter, name) for name in names}
    for name in names:
        setattr(gguf.GGUFWriter, name, lambda writer, **_: writers.append(writer))
    sys.argv[1:] = arguments
    convert()
    for name, method in methods.items():
        setattr(gguf.GGUFWriter, name, method)
    for info in writers[0].tensors[0].values():
        if len(info.shape) < 2 or min(info.shape[-2:]) < LEAST_MATRIX_SIDE:
            info.tensor = np.asarray(gguf.LazyNumpyTensor.to_eager(info.tensor))
        else:
            info.tensor = None
    return writers[0]


def write(source, path, types, with_values):
    writer = gguf.GGUFWriter(path, source.arch)
    writer.kv_data = source.kv_data
    writer.tensors = [{}]
    tensors = source.tensors[0]
    for name, info in tensors.items():
        kind, data = info.dtype, info.tensor
        if data is None:
            # Tokens must differ enough to go to different experts.
            is_table = name == "token_embd.weight" and "output.weight" in tensors
            deviation = 1.0 if is_table else info.shape[-1] ** -0.5
            kind = types.get(name, kind)
            data = Matrix(tuple(info.shape), kind, deviation if with_values else None)
        writer.tensors[0][name] = gguf.gguf_writer.TensorInfo(info.shape, kind, data.nbytes, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_in(file_type, path):
    """Of the tensors that the quantiser would change."""
    log = []
    keep = llama.llama_log_callback(lambda level, text, data: log.append(text.decode()))
    llama.llama_log_set(keep, None)
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.dry_run = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}"), True
    if llama.llama_model_quantize(path.encode(), os.devnull.encode(), ctypes.byref(options)):
        sys.exit(f"{''.join(log[-5:])}llama.cpp cannot quantize the model")
    found = re.findall(r"^\[[ \d/]+\] (\S+) .*MiB \((\w+)\)$", "".join(log), re.MULTILINE)
    if not found:
        sys.exit("The quantiser's dry run names no types.")
    return {name: gguf.GGMLQuantizationType[kind.upper()] for name, kind in found}


def main():
    stem, file_types, *arguments = sys.argv[1:]
    llama.llama_backend_init()
    with tempfile.NamedTemporaryFile(suffix=".gguf") as hollow:
        source = converted([*arguments, "--outfile", hollow.name])
        write(source, hollow.name, {}, with_values=False)
        for file_type in file_types.split(","):
            types = {} if file_type == "BF16" else types_in(file_type, hollow.name)
            write(source, f"{stem}-{file_type}.gguf", types, with_values=True)


if __name__ == "__main__":
    main()

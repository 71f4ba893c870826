"""Embeds real text with Ebbtide, ONNX Runtime and OpenVINO in turn, and prints a table.

    python benchmarks/embedding_speed.py wiki.test.txt
    python benchmarks/embedding_speed.py wiki.test.txt --int8

Each engine goes from strings to unit vectors, for a model with mean pooling. For each workload, a
peer first tries its ways of using the cores and several sizes of batch, and keeps the fastest. The
first run installs the peers in --cache-dir and converts the model for them.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from peers.drive_embedding import ENGINES, MAX_TOKENS
from peers.install import Peers
from peers.process import DriverProcess
from tokenizers import Tokenizer

from ebbtide.backends.cpu.formats import BOUNDED_BITS
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.bench.offline.limits import describe, measure_limits
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import fetch_model
from ebbtide.models.pooling.build import build_pooling_model
from ebbtide.ops.encoder import EncoderAttention
from ebbtide.ops.trace import count_weights
from ebbtide.platform.system import default_num_threads

REST_SECONDS = 0.1  # in which the last engine's threads stop spinning


class Workload(NamedTuple):
    calls: list[list[str]]  # its time is that of the median call
    batch_sizes: tuple[int, ...]  # for a peer to try


def workloads_of(text):
    paragraphs = [line.strip() for line in text.splitlines() if len(line) > 100]
    sentences = [
        each + " ." for line in paragraphs for each in line.removesuffix(" .").split(" . ")
    ]
    words = " ".join(paragraphs).split()
    passages = [" ".join(words[at : at + MAX_TOKENS]) for at in range(0, 8000, 1000)]
    queries = [[" ".join(each.split()[:10])] for each in sentences[300:400]]
    workloads = {
        "sentences": Workload([sentences[:192]], (8, 4, 16, 32)),
        "passages": Workload([passages], (1, 2, 4)),
        "one query": Workload(queries, (1,)),
    }
    return workloads, [*sentences[400:464], " ".join(words[-MAX_TOKENS:])]


def run(driver, workload, mode, batch_size):
    time.sleep(REST_SECONDS)
    answer = driver.ask({"calls": workload.calls, "mode": mode, "batch_size": batch_size})
    return median(answer["seconds"]), np.array(answer["vectors"])


def best_settings(driver, workload):
    """The mode and the size of batch."""
    tried = {}

    def seconds_of(settings):
        if settings not in tried:
            run(driver, workload._replace(calls=[workload.calls[0][:2]]), *settings)  # a warm-up
            tried[settings] = run(driver, workload, *settings)[0]
        return tried[settings]

    modes = driver.description["modes"]
    mode, size = min(((each, workload.batch_sizes[0]) for each in modes), key=seconds_of)
    sizes = workload.batch_sizes if len(modes) > 1 else (size,)
    return min(((mode, each) for each in sizes), key=seconds_of)


def roofline_seconds(encoder, lengths, limits, int8):
    """Of the products alone, at the peak of the quickest instructions that each could use."""
    _, num_weights = count_weights(op for op in encoder.ops if encoder.rows_per_result[op])
    heads_width = sum(op.width for op in encoder.ops if isinstance(op, EncoderAttention))
    bounded_bits = BOUNDED_BITS.get(choose_kernels().name, ())
    rate = max(limits.flops, limits.int4_ops / 2 if 16 in bounded_bits else 0)
    int8_rate = limits.int4_ops if 8 in bounded_bits else limits.int8_ops
    products = 2 * num_weights * lengths.sum() / (int8_rate if int8 else rate)
    return products + 4 * heads_width * (lengths**2).sum() / rate


def start_drivers(arguments, folder, calibration, stack):
    peers = Peers(arguments.cache_dir.expanduser())
    setup = {
        "folder": str(folder),
        "onnx": arguments.onnx or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        "work": str(peers.models(arguments.model)),
        "int8": arguments.int8,
        "threads": arguments.threads,
        "calibration": calibration,
    }
    drivers = {}
    for name in ENGINES:
        python = Path(sys.executable) if name == "Ebbtide" else peers.python("embedding")
        own = setup | {"engine": name}
        driver = DriverProcess(python, "drive_embedding.py", peers.environment(), own)
        drivers[name] = stack.enter_context(contextlib.closing(driver))
    return drivers


def compare(drivers, workload, rounds):
    """Prints a line for each engine, and returns Ebbtide's median time."""
    chosen = {name: best_settings(driver, workload) for name, driver in drivers.items()}
    seconds, vectors = {name: [] for name in drivers}, {}
    for number in range(rounds):
        for name in list(drivers)[:: -1 if number % 2 else 1]:
            taken, vectors[name] = run(drivers[name], workload, *chosen[name])
            seconds[name].append(taken)
    own = seconds["Ebbtide"]
    print(f"  Ebbtide: {1e3 * median(own):.2f} ms")
    for name in list(drivers)[1:]:
        leads = np.array(seconds[name]) / own
        cosine = (vectors[name] * vectors["Ebbtide"]).sum(1).min()
        print(
            f"  {name} {drivers[name].description['version']} ({chosen[name][0]}, batches of "
            f"{chosen[name][1]}): {1e3 * median(seconds[name]):.2f} ms; Ebbtide's lead "
            f"{median(leads):.2f} ({leads.min():.2f} to {leads.max():.2f}); "
            f"least cosine {cosine:.6f}"
        )
    return median(own)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="WikiText-2's test set")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", help="the model's ONNX file; needed with --model")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_num_threads())
    parser.add_argument("--cache-dir", type=Path, default=Path("~/.cache/ebbtide-peers"))
    arguments = parser.parse_args()
    if arguments.model != parser.get_default("model") and not arguments.onnx:
        parser.error("--model needs --onnx")

    settings = ModelSettings(arguments.model)
    files = fetch_model(settings)
    encoder = build_pooling_model(files, settings).encoder
    tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    workloads, calibration = workloads_of(arguments.text.read_text())
    limits = measure_limits(arguments.threads)
    print(f"{arguments.threads} threads: {describe(limits)}")
    with contextlib.ExitStack() as stack:
        drivers = start_drivers(arguments, files.folder, calibration, stack)
        for name, workload in workloads.items():
            texts = [text for call in workload.calls for text in call]
            lengths = np.array([len(each) for each in tokenizer.encode_batch(texts)])
            print(f"{name}: {len(texts)} of {lengths.min()} to {lengths.max()} tokens", end="")
            print(f", {lengths.sum():,} in all", flush=True)
            seconds = compare(drivers, workload, arguments.rounds)
            if len(workload.calls) == 1:
                least = roofline_seconds(encoder, lengths, limits, arguments.int8)
                print(f"  Ebbtide has {least / seconds:.0%} of the roofline", flush=True)


if __name__ == "__main__":
    main()

"""How near one request's decoding comes to the roofline, in each format of quantised checkpoints.

The model has Qwen3-4B's widths, three layers and dummy weights. The formats take turns, beside
`int8` and `int4`, and the bandwidth is measured before and after them.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.bench.offline.limits import measure_limits
from ebbtide.bench.offline.roofline import model_cost
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.platform.system import default_num_threads
from ebbtide.types.step import SamplerSpec

NUM_ROUNDS = 30
CONFIG = {
    **{"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 256},
    **{"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 8},
}
GPTQ = {"quant_method": "gptq", "bits": 4, "sym": True}
# The setting `quantization`, and the checkpoint's config.
FORMATS = {
    "int8": ("int8", None),
    "FP8": (None, {"quant_method": "fp8"}),
    "int4": ("int4", None),
    "GPTQ": (None, GPTQ),
    "GPTQ with desc_act": (None, GPTQ | {"desc_act": True}),
    "AWQ": (None, {"quant_method": "awq"}),
    "NVFP4": (None, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def load(rounding, config, num_threads):
    """Returns the rig, and the bytes that a step reads."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"quantization_config": config}))
        settings = ModelSettings(model=folder, load_format="dummy")
        model = build_model(fetch_model(settings), settings)
    rig = Standalone(model, num_threads, StepShape(16, 1, 16, 0), 16, rounding)
    return rig, model_cost(model, rounding).weight_bytes


def step_seconds(rig):
    batch = rig.batch([Chunk(0, 0, 1)], SamplerSpec(prompt_len=0))
    start = time.perf_counter()
    rig.runner.submit(batch)
    rig.runner.collect()
    return time.perf_counter() - start


def main():
    num_threads = default_num_threads()
    loaded = {name: load(*each, num_threads) for name, each in FORMATS.items()}
    before = measure_limits(num_threads).bandwidth
    rounds = [[step_seconds(rig) for rig, _ in loaded.values()] for _ in range(NUM_ROUNDS)]
    after = measure_limits(num_threads).bandwidth
    print(f"Memory reads {before / 1e9:.1f} GB/s before, and {after / 1e9:.1f} after.")
    for (name, (rig, size)), seconds in zip(loaded.items(), zip(*rounds, strict=True), strict=True):
        share = size / median(seconds) / max(before, after)
        print(f"{name}: {size / 1e6:.0f} MB, {median(seconds) * 1e3:.2f} ms, {share:.0%}")
        rig.pool.close()


if __name__ == "__main__":
    main()

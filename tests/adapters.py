"""Writes random LoRA adapters in PEFT's layout, in milliseconds and without torch."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import read_spec
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.files import locate_model
from tests.checkpoints import write_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each layer's projections, those of its experts among them. Latent attention's last is refused.
PROJECTIONS = r"(?!.*kv_b_proj).*layers\.\d+\..*(proj\w*|_linear)"
EVERYTHING = PROJECTIONS + r"|lm_head|model\.embed_tokens"


class _Shapes(Checkpoint):
    """Notes what a model takes, as it would be in plain safetensors."""

    def __init__(self):
        self.taken = {}

    def take(self, name, *shape):
        self.taken[name] = shape
        return super().take(name, *shape)


def write_adapter(folder, base, rank=8, seed=0, modules=PROJECTIONS, **config) -> Path:
    """For the modules of the model at `base` whose whole name matches `modules`."""
    settings, shapes = ModelSettings(str(base)), _Shapes()
    read_spec(locate_model(settings, with_weights=False), settings)[0].trace(shapes)
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.taken.items():
        module = name.removesuffix(".weight")
        if module == name or len(shape) != 2 or not re.fullmatch(modules, module):
            continue
        is_embedding = module.endswith("embed_tokens")
        outputs, inputs = shape[::-1] if is_embedding else shape
        factor = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        sides = {"A": ((rank, inputs), inputs**-0.5), "B": ((outputs, rank), 0.3 * rank**-0.5)}
        for letter, (size, spread) in sides.items():
            values = random.standard_normal(size, np.float32) * np.float32(spread)
            key = f"base_model.model.{module}.{factor.format(letter)}"
            tensors[key] = values.astype(ml_dtypes.bfloat16)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    write_json(folder / CONFIG, usual | config)
    return folder

"""A LoRA adapter's two files. One that is taken is also loaded, and run for a token."""

import contextlib
import json

from ebbtide import LLM, SamplingParams
from ebbtide.lora.request import LoRARequest
from fuzz.target import Target, as_seeds
from fuzz.targets.checkpoints import write_input
from tests.adapters import CONFIG, WEIGHTS, write_adapter
from tests.checkpoints import write_checkpoint

_MODULES = r".*(q_proj|up_proj|lm_head|embed_tokens)"
_SOURCES = ["lora/*.py", "models/lora.py"]
_CONFIGS = (
    {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "use_rslora": True},
    {"r": 5, "rank_pattern": {"lm_head": 2, r"model\.(layers|embed).*": 2}, "bias": "none"},
    {"r": 2, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1.5}, "target_parameters": ["a"]},
)


@contextlib.contextmanager
def _runner(folder):
    base = write_checkpoint(folder / "base", hidden_size=16, num_hidden_layers=1)
    adapter = write_adapter(folder / "adapter", base, rank=2, modules=_MODULES)
    for name in (CONFIG, WEIGHTS):
        write_input(adapter / name, (adapter / name).read_bytes())
    small = {"max_model_len": 16, "max_num_seqs": 1, "num_threads": 1, "max_cpu_loras": 1}
    with LLM(base, enable_lora=True, **small) as llm:

        def run(name, data):
            write_input(adapter / name, data)
            request, params = LoRARequest("a", 1, adapter), SamplingParams(max_tokens=1)
            [output] = llm.generate([[5, 6]], params, lora_request=request, use_tqdm=False)
            assert output.outputs[0].finish_reason != "error", output.outputs[0].stop_reason

        yield adapter, run


@contextlib.contextmanager
def adapter_config(folder):
    with _runner(folder) as (_, run):
        yield Target(lambda data: run(CONFIG, data), as_seeds(*_CONFIGS), _SOURCES)


@contextlib.contextmanager
def adapter_weights(folder):
    """The input is each tensor's type and shape, so that most files are well formed."""

    def parse(data):
        try:
            content = _file_of(json.loads(data))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            content = data
        run(WEIGHTS, content)

    with _runner(folder) as (adapter, run):
        whole = (adapter / WEIGHTS).read_bytes()
        header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
        described = {name: [each["dtype"], each["shape"]] for name, each in header.items()}
        yield Target(parse, [*as_seeds(described), whole], _SOURCES)


def _file_of(tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = {"BF16": 2, "F16": 2, "F32": 4, "U8": 1}[dtype]
        for length in shape:
            size = min(size * int(length), 1 << 16)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += max(size, 0)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"<" * end

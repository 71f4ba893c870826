"""An adapter that is damaged, or that cannot be applied, is refused with its tensor or key."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ebbtide import LLM, ModelLoadError, SamplingParams
from ebbtide.config.model import ModelSettings
from ebbtide.lora.locate import refer_to
from ebbtide.lora.request import LoRARequest
from tests.adapters import CONFIG, WEIGHTS, write_adapter
from tests.checkpoints import edit_json, read_tensors
from tests.weights.test_download import hub  # noqa: F401

LAYER = "base_model.model.model.layers.1"
QUERY = f"{LAYER}.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, enable_lora=True, max_lora_rank=16) as llm:
        yield llm


@pytest.fixture
def adapter(tiny_llama, tmp_path):
    return write_adapter(tmp_path / "adapter", tiny_llama)


def answer(llm, folder):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    request = folder and LoRARequest("a", 1, folder)
    [output] = llm.generate("Hello", params, lora_request=request, use_tqdm=False)
    return output.outputs[0].cumulative_logprob


def edit_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [3]),
        ("lora_bias", True),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 1], [0, 2]]),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("arrow_config", {"top_k": 2}),
        ("use_something_new", True),
        ("r", 0),
        ("r", "8"),
        ("lora_alpha", float("nan")),
        ("use_rslora", "yes"),
        ("rank_pattern", [8]),
        ("rank_pattern", {"q_proj": 0}),
        ("alpha_pattern", {"(a+)+b": 1}),
        ("alpha_pattern", {"[": 1}),
        ("target_parameters", "experts"),
    ],
)
def test_a_config_is_refused_by_its_key(llm, adapter, key, value):
    edit_json(adapter / CONFIG, **{key: value})
    with pytest.raises(ModelLoadError, match=rf"(?s)(?=.*{key})(?=.*{CONFIG})"):
        answer(llm, adapter)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({B: None}, r"q_proj\.lora_A.*no lora_B"),
        ({A: ones(4, 64)}, r"q_proj\.lora_A.*rank 8"),
        ({B: ones(64, 4)}, r"q_proj\.lora_B.*8 rows"),
        ({A: ones(8, 63)}, r"q_proj\.lora_A.*\[8, 64\]"),
        ({B: ones(65, 8)}, r"q_proj\.lora_B.*\[64, 8\]"),
        ({B: ones(64, 8) * np.nan}, "NaN or infinity in tensor"),
        ({B: ones(64, 8, dtype=np.int32)}, r"q_proj\.lora_B.*I32"),
        ({f"{QUERY}.lora_magnitude_vector": ones(64)}, "lora_magnitude_vector"),
        ({f"{QUERY}.base_layer.bias": ones(64)}, r"base_layer\.bias"),
        ({f"{LAYER}.input_layernorm.weight": ones(64)}, "input_layernorm"),
        ({f"{QUERY}.base_layer.weight": ones(64, 64)}, r"q_proj\.base_layer.*would replace"),
        ({TABLE: ones(304, 64)}, r"embed_tokens.*new tokens"),
        ({TABLE: ones(300, 64)}, r"embed_tokens.*would replace"),
        (
            {A.replace(".1.", ".2."): ones(8, 64), B.replace(".1.", ".2."): ones(64, 8)},
            r"layers\.2.*model lacks",
        ),
    ],
)
def test_weights_are_refused_by_their_tensor(llm, adapter, changes, complaint):
    edit_tensors(adapter, changes)
    with pytest.raises(ModelLoadError, match=complaint):
        answer(llm, adapter)


def test_files_that_are_missing_cut_short_or_pickled_are_named(llm, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    for complaint, then in (
        (WEIGHTS, lambda: (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")),
        ("pickled", (adapter / CONFIG).unlink),
        (f"no {CONFIG}", lambda: shutil.rmtree(adapter)),
        ("no such folder", lambda: None),
    ):
        with pytest.raises(ModelLoadError, match=complaint):
            answer(llm, adapter)
        then()


def test_a_rank_above_the_flags_is_refused(llm, tiny_llama, tmp_path):
    with pytest.raises(ModelLoadError, match="rank 17, and --max-lora-rank is 16"):
        answer(llm, write_adapter(tmp_path, tiny_llama, rank=17))


def test_other_ways_of_saving_one_adapter_give_one_answer(llm, tiny_llama, adapter, caplog):
    expected = answer(llm, adapter)
    assert expected != answer(llm, None)
    tensors = load_file(adapter / WEIGHTS)
    for rename in (
        lambda name: name.replace("model.model.", "model."),  # trained on the bare decoder
        lambda name: name.removeprefix("base_model.model.").replace(".weight", ".default.weight"),
    ):
        renamed = {rename(name): each.astype(np.float32) for name, each in tensors.items()}
        save_file(renamed, adapter / WEIGHTS)
        assert answer(llm, adapter) == expected
    edit_tensors(adapter, {TABLE: read_tensors(tiny_llama)["model.embed_tokens.weight"]})
    config = json.loads((adapter / CONFIG).read_text()) | {"r": 8.0, "a_tools_note": "x"}
    (adapter / CONFIG).write_text(json.dumps(config), encoding="utf-16")
    assert answer(llm, adapter) == expected
    assert "a_tools_note" in caplog.text


def test_a_hub_id_is_downloaded_once_and_without_its_pickle(hub, adapter):  # noqa: F811
    (adapter / "adapter_model.bin").write_bytes(b"pickle")
    hub.publish("acme/sql", adapter)
    settings = ModelSettings("base")
    ref, _ = refer_to("sql", "acme/sql", settings)
    assert ref.digest == refer_to("sql", str(adapter), settings)[0].digest
    assert sorted(hub.downloaded()) == [CONFIG, WEIGHTS]
    num_requests = len(hub.requests)
    assert refer_to("sql", "acme/sql", settings)[0] == ref
    assert len(hub.requests) == num_requests
    with pytest.raises(ModelLoadError, match="acme/absent was not found"):
        refer_to("sql", "acme/absent", settings)

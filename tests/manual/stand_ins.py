"""The models and files that the manual's examples name. A folder is found before a hub id is."""

import json

from gguf import GGMLQuantizationType as Type

from tests.adapters import write_adapter
from tests.checkpoints import SMOL_135M, SMOL_360M, write_checkpoint, write_json
from tests.gguf_files import convert
from tests.pictures import picture
from tests.pooling_models import CROSS_ENCODER, MINILM, write_embedder, write_encoder
from tests.vision_checkpoints import save_vision_family

_TINY_MODELS = (SMOL_135M, SMOL_360M, "HuggingFaceTB/SmolLM2-1.7B-Instruct", "my-model")
_GGUF_FILES = ("SmolLM2-360M-Instruct-Q4_K_M.gguf", "model-Q4_K_M.gguf")

# The published config.json of each, less the keys that mean nothing to a plan.
_BODY_OF_7B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_MISTRAL = {
    "architectures": ["MistralForCausalLM"],
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
REAL_CONFIGS = {
    "meta-llama/Llama-3.1-8B-Instruct": {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "mistralai/Mistral-7B-Instruct-v0.2": _MISTRAL | {"rope_theta": 1e6, "sliding_window": None},
}


def write_stand_ins(folder):
    for name in (*_TINY_MODELS, "openai-community/gpt2"):
        write_checkpoint(folder / name, max_position_embeddings=8192, num_hidden_layers=1)
    write_embedder(folder / MINILM)
    write_encoder(folder / CROSS_ENCODER, labels=["relevant"])
    save_vision_family(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    picture().save(folder / "photo.jpg")
    write_adapter(folder / "adapters/sql", folder / SMOL_360M)
    for name in _GGUF_FILES:
        convert(folder / SMOL_360M, folder / name, Type.Q4_0)
    for name, config in REAL_CONFIGS.items():
        (folder / name).mkdir(parents=True)
        write_json(folder / name / "config.json", _BODY_OF_7B | config)

    turns = [{"from": "human", "value": "Name a fruit."}, {"from": "gpt", "value": "A ripe fig."}]
    write_json(folder / "sharegpt.json", [{"conversations": turns}])
    entry = {"timestamp": 0, "input_length": 600, "output_length": 200, "hash_ids": [0, 1]}
    (folder / "conversation_trace.jsonl").write_text(json.dumps(entry))
    (folder / "question.jsonl").write_text(json.dumps({"turns": ["Name a fruit.", "Why?"]}))
    (folder / "wiki.test.txt").write_text("The tide went out, and the boats lay on the mud. " * 20)

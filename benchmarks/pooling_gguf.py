"""Pooling models that llama.cpp's converter has written, against their safetensors.

    python benchmarks/pooling_gguf.py --llama-cpp DIR [MODEL ...]

MiniLM has its real weights. The others are tiny and random, with a published model's tokenizer,
since the converter takes no other. The tests hold the safetensors to transformers. The exit status
is 1 if the two files give other tokens, or results that differ by over 1%.
"""

import argparse
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from ebbtide import LLM
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import fetch_model
from ebbtide.weights import layout

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import SMOL_135M, edit_json
from tests.models.pooling.running import error_of, save_family
from tests.pooling_models import MINILM, write_modules

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "ForSequenceClassification"
# The family, its head, whose tokenizer it gets, and what sentence-transformers adds.
RANDOM = {
    "xlm-r": ("xlm_roberta", "Model", MULTILINGUAL, {"modes": ["cls_token"]}),
    "xlm-r-reranker": ("xlm_roberta", RERANKER, MULTILINGUAL, None),
    "distilbert-reranker": ("distilbert", RERANKER, MINILM, None),
    "nomic": ("nomic_bert", "Model", MINILM, {}),
    "modernbert": ("modernbert", "Model", SMOL_135M, {}),
    "qwen3": ("qwen3", "Model", SMOL_135M, {"modes": ["lasttoken"]}),
    "qwen3-reranker": ("qwen3", "ForCausalLM", SMOL_135M, None),
    "gemma": ("gemma", "Model", SMOL_135M, {"dense": [96, 72]}),
}
# Nomic's own keys, which the converter wants.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
NOMIC |= {"prenorm": False, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
TEXTS = ["Hello, wörld!", "How many people live in Berlin?", "the tide goes out and comes in " * 9]


def save(name: str, folder: Path) -> None:
    family, head, source, modules = RANDOM[name]
    files = fetch_model(ModelSettings(model=source))
    changes = {"num_labels": 1} if head == RERANKER else {}
    if family == "gemma":  # the converter keeps no other pattern of windows than the usual one
        changes = {"num_hidden_layers": 6, "layer_types": None}
    if family == "xlm_roberta":  # nor another activation
        changes["hidden_act"] = "gelu"
    if family == "modernbert":
        changes = {"sep_token_id": 2}
    save_family(folder, family, head, vocab_size=files.config["vocab_size"], **changes)
    for path in filter(Path.exists, (files.folder / each for each in layout.TOKENIZER_FILES)):
        shutil.copyfile(path, folder / path.name)
    if modules is not None:
        write_modules(folder, width=72, **modules)
    if source == MULTILINGUAL:
        edit_json(folder / "tokenizer_config.json", tokenizer_class="XLMRobertaTokenizer")
    if family == "nomic_bert":
        edit_json(folder / "config.json", **NOMIC)


def add_separators(folder: Path) -> None:
    """As ModernBERT's tokenizer has. With them, the converter would not know this one."""
    stored = json.loads((folder / layout.TOKENIZER).read_text())
    stored["post_processor"] = {"type": "BertProcessing", "sep": ["", 2], "cls": ["", 1]}
    (folder / layout.TOKENIZER).write_text(json.dumps(stored))


def results(model: Path, is_reranker: bool, **settings: object) -> tuple[list, np.ndarray]:
    with LLM(str(model), num_threads=1, **settings) as llm:
        if is_reranker:
            outputs = llm.score(TEXTS[1], TEXTS, use_tqdm=False)
            rows = [[each.outputs.score] for each in outputs]
        else:
            outputs = llm.embed(TEXTS, use_tqdm=False)
            rows = [each.outputs.embedding for each in outputs]
    return [list(each.prompt_token_ids) for each in outputs], np.array(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=["minilm", *RANDOM])
    parser.add_argument("--llama-cpp", type=Path, required=True)
    args, passed = parser.parse_args(), True
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = Path(scratch, name), Path(scratch, "model.gguf")
            if name == "minilm":
                folder = fetch_model(ModelSettings(model=MINILM)).folder
            else:
                save(name, folder)
            words = [folder, "--outfile", file, "--outtype", "f16"]
            words.append("--sentence-transformers-dense-modules")
            with mock.patch.object(sys, "argv", ["convert", *map(str, words)]):
                runpy.run_path(str(args.llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")
            if name == "modernbert":
                add_separators(folder)
            is_reranker = name.endswith("reranker")
            tokens, expected = results(
                folder, is_reranker, convert="classify" if is_reranker else None
            )
            gguf_tokens, ours = results(file, is_reranker)
        error = error_of(ours, expected)
        print(f"{name}: same tokens: {tokens == gguf_tokens}; error {error:.5f}", flush=True)
        passed &= tokens == gguf_tokens and error < 0.01
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

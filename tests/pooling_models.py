"""Writes tiny random embedders and classifiers, in milliseconds and without torch.

They are BERTs with a lower-casing WordPiece vocabulary: `SPECIAL`, `WORDS`, then the letters, the
digits and some punctuation, alone and as the rest of a word.
"""

import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import BertWordPieceTokenizer

from tests.checkpoints import write_json, write_tensors

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH, LONGEST = 64, 128  # by default; the second is in tokens
CLS, SEP = 2, 3
SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
WORDS = ("the", "cat", "dog", "red", "green", "blue", "hello", "world", "query", "is", "##ing")
_CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = (*SPECIAL, *WORDS, *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS), *".,:?!")


def write_encoder(folder, *, labels=None, hidden_size=64, positions=128, seed=0, **config) -> Path:
    """A bare BERT, or with `labels` a classifier. One label makes a reranker."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    stated = {
        "architectures": ["BertForSequenceClassification" if labels else "BertModel"],
        "model_type": "bert",
        "vocab_size": len(VOCABULARY),
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": positions,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    }
    if labels:
        stated["id2label"] = dict(enumerate(labels))
    write_json(folder / "config.json", stated | config)
    write_tensors(folder, _tensors(stated | config, len(labels or ()), seed))
    write_wordpiece(folder)
    return folder


def write_embedder(folder, **options) -> Path:
    """As most published ones are: the mean, normalised."""
    return write_modules(write_encoder(folder, **options))


def write_wordpiece(folder):
    vocab = {token: at for at, token in enumerate(VOCABULARY)}
    BertWordPieceTokenizer(vocab).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})


def write_modules(
    folder,
    *,
    modes=("mean_tokens",),
    width=64,
    dense=(),
    normalize=True,
    include_prompt=True,
    prompts=None,
    **transformer,
) -> Path:
    """sentence-transformers' older layout. `dense` has the widths of layers without activation."""
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]

    def add(kind, config=None):
        at = len(listed)
        path, full_name = f"{at}_{kind}", f"sentence_transformers.models.{kind}"
        listed.append({"idx": at, "name": str(at), "path": path, "type": full_name})
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            write_json(folder / path / "config.json", config)
        return folder / path

    switches = {f"pooling_mode_{mode}": True for mode in modes}
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False}
    add("Pooling", pooling | switches | {"include_prompt": include_prompt})
    width *= len(modes)
    for outputs in dense:
        config = {"in_features": width, "out_features": outputs, "bias": False}
        place = add("Dense", config | {"activation_function": "torch.nn.modules.linear.Identity"})
        weight = np.random.default_rng(outputs).standard_normal((outputs, width), np.float32)
        save_file({"linear.weight": weight / np.float32(width**0.5)}, place / "model.safetensors")
        width = outputs
    if normalize:
        add("Normalize")
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})
    return folder


def _tensors(config, num_labels, seed):
    rng, tensors = np.random.default_rng(seed), {}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    prefix = "bert." if num_labels else ""

    def add_matrix(name, outputs, inputs, gain=1.0):
        values = rng.standard_normal((outputs, inputs), np.float32)
        tensors[f"{name}.weight"] = values * np.float32(gain / inputs**0.5)

    def add_linear(name, outputs, inputs, gain=1.0):
        add_matrix(name, outputs, inputs, gain)
        tensors[f"{name}.bias"] = rng.standard_normal(outputs, np.float32) / 8

    def add_norm(name):
        tensors[f"{name}.LayerNorm.weight"] = rng.uniform(0.5, 1.5, hidden).astype(np.float32)
        tensors[f"{name}.LayerNorm.bias"] = rng.standard_normal(hidden, np.float32) / 8

    rows = {"word": config["vocab_size"], "position": config["max_position_embeddings"]}
    for name, num_rows in (rows | {"token_type": 2}).items():
        add_matrix(f"{prefix}embeddings.{name}_embeddings", num_rows, hidden)
    add_norm(f"{prefix}embeddings")
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}encoder.layer.{index}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            add_linear(f"{layer}.attention.{part}", hidden, hidden, gain=1.2)
        add_norm(f"{layer}.attention.output")
        add_linear(f"{layer}.intermediate.dense", inner, hidden)
        add_linear(f"{layer}.output.dense", hidden, inner)
        add_norm(f"{layer}.output")
    add_linear(f"{prefix}pooler.dense", hidden, hidden)
    if num_labels:
        add_linear("classifier", num_labels, hidden, gain=2.0)
    return tensors

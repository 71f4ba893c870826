"""Writes a tiny random BERT, as an embedder or a classifier, in milliseconds and without torch."""

import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.checkpoints import write_json

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONGEST = 128  # tokens of an input
WIDTH = 32
CLS, SEP = 2, 3
WORDS = ("tide", "ebb", "boat", "mud", "fig", "noon", "the", "is", "query")
_LETTERS = string.ascii_lowercase + string.digits
_VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *_LETTERS, *string.punctuation),
    *(f"##{letter}" for letter in _LETTERS),
]


def write_bert(folder, labels=(), width=WIDTH) -> Path:
    """Without labels it is an embedder that takes the mean, and has a prompt named "query"."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["BertForSequenceClassification" if labels else "BertModel"],
        "model_type": "bert",
        "vocab_size": len(_VOCABULARY),
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": width // 32,
        "max_position_embeddings": LONGEST,
    }
    if labels:
        config["id2label"] = dict(enumerate(labels))
    else:
        _write_modules(folder, width)
    write_json(folder / "config.json", config)
    save_file(_tensors(width, len(labels)), folder / "model.safetensors")
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def _write_modules(folder, width):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in paths.items()
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling" / "config.json", pooling)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})


def _tensors(width, num_labels):
    random, layer = np.random.default_rng(num_labels), "encoder.layer.0"
    tables = {"word": len(_VOCABULARY), "position": LONGEST, "token_type": 2}
    matrices = {
        f"{layer}.attention.self.{name}": (width, width) for name in ("query", "key", "value")
    }
    matrices[f"{layer}.attention.output.dense"] = (width, width)
    matrices |= {f"{layer}.intermediate.dense": (32, width), f"{layer}.output.dense": (width, 32)}
    if num_labels:
        matrices |= {"pooler.dense": (width, width), "classifier": (num_labels, width)}
    tensors = {
        f"embeddings.{name}_embeddings.weight": random.normal(size=(rows, width))
        for name, rows in tables.items()
    }
    for name, shape in matrices.items():
        tensors[f"{name}.weight"] = random.normal(size=shape) / shape[1] ** 0.5
        tensors[f"{name}.bias"] = random.normal(size=shape[0]) / 10
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        tensors[f"{name}.LayerNorm.weight"] = np.ones(width)
        tensors[f"{name}.LayerNorm.bias"] = np.zeros(width)
    return {
        f"bert.{name}" if num_labels and "classifier" not in name else name: values.astype("f4")
        for name, values in tensors.items()
    }


def _tokenizer():
    tokenizer = Tokenizer(models.WordPiece({word: at for at, word in enumerate(_VOCABULARY)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(_VOCABULARY[:5])
    return tokenizer

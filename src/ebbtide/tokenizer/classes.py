"""Transformers' named tokenizer classes, which split text in their own way.

They do so whatever tokenizer.json says, and it shows in the ids: SmolLM2's file splits off digits
first, and its class does not.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from ebbtide.tokenizer import encoders
from ebbtide.tokenizer.sentencepiece import space_restorers
from ebbtide.tokenizer.vocabulary import decoder_steps

# These can be built from vocab.json and merges.txt.
BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "RobertaTokenizer")
WORDPIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer")
XLM_R_CLASS = "XLMRobertaTokenizer"

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}| ?[^\sLETTERS\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}
# What a class assumes where the config is silent.
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    **dict.fromkeys(_QWEN_LETTERS, _QWEN_TOKENS),
    "GemmaTokenizer": {f"{n}_token": f"<{n}>" for n in ("unk", "bos", "eos", "pad", "mask")},
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS,
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer"), encoders.BERT_TOKENS),
    **dict.fromkeys(("RobertaTokenizer", XLM_R_CLASS), encoders.ROBERTA_TOKENS),
    "MPNetTokenizer": encoders.ROBERTA_TOKENS | {"unk_token": "[UNK]"},
}
# By model type. Transformers trusts these over `tokenizer_class`; "" leaves it to tokenizer.json.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "ministral", "mixtral", "phi3", "ministral3", "mistral3"), ""),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), ""),
}
_USUAL_CLASSES = {
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "BertTokenizer"),
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": XLM_R_CLASS,
}


def class_name(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    model_type = model_config.get("model_type", "")
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name: str = _FORCED_CLASSES.get(model_type, stated or _USUAL_CLASSES.get(model_type, ""))
    return name.removesuffix("Fast")


def is_followed(name: str) -> bool:
    return name in _DEFAULT_TOKENS


def default_tokens(name: str) -> dict[str, str]:
    return _DEFAULT_TOKENS.get(name, {})


def follow_class(
    backend: tokenizers.Tokenizer, name: str, config: dict[str, Any]
) -> dict[str, Any]:
    """Changes the backend, and returns the config with the class's defaults."""
    is_byte_level = any(step["type"] == "ByteLevel" for step in decoder_steps(backend))
    if not is_followed(name) or is_byte_level != (name in BYTE_LEVEL_CLASSES):
        return config
    prefix_space = config.get("add_prefix_space")
    if name in (*WORDPIECE_CLASSES, XLM_R_CLASS):
        return _follow_encoder_class(backend, name, config)
    restore_spaces = space_restorers()
    backend.normalizer = None
    if name in ("GPT2Tokenizer", "RobertaTokenizer"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name in _QWEN_LETTERS:
        backend.normalizer = normalizers.NFC()
        pattern = _QWEN_WORDS.replace("LETTERS", _QWEN_LETTERS[name])
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    elif name == "GemmaTokenizer":
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = None
        backend.decoder = decoders.Sequence(restore_spaces)
    else:
        scheme = "never"
        if prefix_space is not False:
            scheme = "always" if name == "LlamaTokenizer" and config.get("legacy") else "first"
            restore_spaces.append(decoders.Strip(content=" ", left=1))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(restore_spaces)
    return _DEFAULT_TOKENS[name] | config


def _follow_encoder_class(
    backend: tokenizers.Tokenizer, name: str, config: dict[str, Any]
) -> dict[str, Any]:
    """Some checkpoints of BERT have XLM-R's tokenizer, and name either class."""
    if name == XLM_R_CLASS and isinstance(backend.model, models.Unigram):
        encoders.split_as_xlm_r(backend, config.get("add_prefix_space") is not False)
    elif name != XLM_R_CLASS and isinstance(backend.model, models.WordPiece):
        encoders.split_as_bert(backend, config)
    else:
        return config
    return _DEFAULT_TOKENS[name] | config

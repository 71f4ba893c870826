"""The tokens of a GGUF file: their kinds, which of them end a text, and how to sample them."""

import enum
import functools

from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.json_files import Fields

TOKENS = "tokenizer.ggml.tokens"
_KINDS = "tokenizer.ggml.token_type"
_END_IDS = "tokenizer.ggml.eos_token_ids"  # Ollama's
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# A file names one end token where its source had several, so the others are known by their text.
_END_TEXTS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
        *("<end_of_turn>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
        *("<turn|>", "<|tool_response>", "<|eot|>"),
    )
)
_END_TEXTS_IF_MARKED = frozenset(("</s>", "<eos>"))  # other vocabularies have them as plain text
_HARMONY_TEXTS = frozenset(("<|end|>", "<|return|>", "<|call|>"))
_USUAL_IDS = {  # by the kind of tokenizer
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class TokenKind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def vocab_size(model: GgufModel) -> int | None:
    """None if the file has no embeddings."""
    table = model.tensors.get("token_embd.weight")
    if table is not None and TOKENS in model.metadata:
        model.array(TOKENS, of_strings=True, count=table.shape[0])
    return None if table is None else table.shape[0]


def token_kinds(model: GgufModel) -> list[int]:
    count = model.array(TOKENS, of_strings=True).count
    if _KINDS not in model.metadata:
        return [TokenKind.NORMAL] * count
    kinds: list[int] = model.array(_KINDS, of_strings=False, count=count).numbers().tolist()
    return kinds


def named_token_id(model: GgufModel, name: str) -> int | None:
    """Takes GGUF's name, such as "bos". Like llama.cpp, passes over an id that no token has."""
    usual = _USUAL_IDS.get(str(model.metadata.get("tokenizer.ggml.model")), {}).get(name)
    token_id = model.metadata.get(f"tokenizer.ggml.{name}_token_id")
    count = model.array(TOKENS, of_strings=True).count if TOKENS in model.metadata else 2**31
    for candidate in (token_id, usual):
        if type(candidate) is int and 0 <= candidate < count:
            return candidate
    return None


@functools.lru_cache(maxsize=4)  # it takes a pass over the vocabulary
def end_token_ids(model: GgufModel) -> tuple[int, ...]:
    ids = {named_token_id(model, name) for name in ("eos", "eot", "eom")}
    if TOKENS in model.metadata:
        tokens, kinds = model.array(TOKENS, of_strings=True).strings(), token_kinds(model)
        if _END_IDS in model.metadata:
            listed = model.array(_END_IDS, of_strings=False).numbers().tolist()
            ids.update(each for each in listed if type(each) is int and 0 <= each < len(tokens))
        for text in (_END_TEXTS | _END_TEXTS_IF_MARKED).intersection(tokens):
            token_id = tokens.index(text)
            if text in _END_TEXTS or kinds[token_id] != TokenKind.NORMAL:
                ids.add(token_id)
        if _HARMONY_TEXTS.issubset(tokens):  # there, <|end|> ends only one message of a reply
            ids |= {tokens.index("<|return|>"), tokens.index("<|call|>")}
            ids.discard(tokens.index("<|end|>"))
    return tuple(sorted(token_id for token_id in ids if token_id is not None))


def read_generation_fields(model: GgufModel) -> Fields:
    """What generation_config.json would hold."""
    values = {
        name: model.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()
    }
    if _SUPPRESSED in model.metadata:
        values["suppress_tokens"] = model.array(_SUPPRESSED, of_strings=False).numbers().tolist()
    return Fields(values | {"eos_token_id": end_token_ids(model)}, model.name)

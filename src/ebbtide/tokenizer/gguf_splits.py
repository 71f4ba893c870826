"""How each byte-level vocabulary cuts a text into words, by the name that GGUF gives its way."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    keeps_whole_words: bool = False  # a word that is a token is not built up from merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'[stmd]|'[rv]e|'ll| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_BETWEEN_STOPS = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_V3 = "|".join(
    [
        r"[!-/:-@\[-`{-~][A-Za-z]+",  # ASCII punctuation leads a word
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)


def _by_letters(number: str, symbols: str = rf"{_SYMBOLS}[\r\n]*", letter: str = r"\p{L}") -> str:
    return "|".join([_CONTRACTION, f"{_LEAD}{letter}+", number, symbols, _SPACES])


def _by_case(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, rf"{_SYMBOLS}[\r\n/]*", _SPACES])


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion exaone4 granite-docling": Splitting(
        (_GPT2,)
    ),
    "modern-bert roberta-bpe": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        (_by_letters(_THREE_DIGITS),), keeps_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_THREE_DIGITS),)),
    "glm4": Splitting((_by_letters(_THREE_DIGITS),), keeps_whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open": Splitting(
        (_by_letters(_DIGIT),)
    ),
    "qwen35": Splitting((_by_letters(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),)),
    "seed-coder": Splitting((_by_letters(_DIGIT, symbols=_SYMBOLS),)),
    "minicpm5": Splitting((_THREE_DIGITS, _by_letters(r"\p{N}+")), keeps_whole_words=True),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), keeps_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Splitting((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3": Splitting((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BETWEEN_STOPS,)),
    "viking": Splitting((_BETWEEN_STOPS, _DIGIT)),
}
SPLITTINGS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}

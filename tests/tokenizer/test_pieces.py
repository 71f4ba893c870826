"""Tokenising in pieces gives the tokens of the whole text, for every kind of tokenizer."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from ebbtide.tokenizer.pieces import PIECE_CHARACTERS, encode_in_pieces
from ebbtide.types.allowance import AllowanceExceeded, allowed

# Llama 3's, which groups digits from the start of their run and looks to the end of white space.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UNITS = [
    "x",
    "ab",
    " ",
    "\n",
    " \n",
    "\t",
    "1",
    "12",
    "7.",
    "=",
    "潮汐",
    "😀",
    "e\u0301",
    "<|im_end|>",
]
UNITS += ["The tide's out, ", "def f(x):\n    return x\n"]
runs = st.tuples(st.sampled_from(UNITS), st.sampled_from([1, 2, 7, 100, 333, 1000, 4099]))
texts = st.lists(runs, max_size=12).map(lambda parts: "".join(unit * n for unit, n in parts))


def trained(model, trainer, normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    corpus = [a * n + b * n for a in UNITS for b in UNITS for n in (1, 5, 12)] + [string.printable]
    tokenizer.train_from_iterator(corpus, trainer(vocab_size=400, show_progress=False))
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


@pytest.fixture(scope="module", params=["smol", "gpt2", "split", "sentencepiece", "unigram"])
def backend(request, smol_135m, gpt2):
    if request.param in ("smol", "gpt2"):
        folder = smol_135m if request.param == "smol" else gpt2
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if request.param == "split":
        split = pre_tokenizers.Split(Regex(SPLIT), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        steps = pre_tokenizers.Sequence([split, as_bytes])
        return trained(models.BPE(), trainers.BpeTrainer, normalizers.NFC(), steps)
    if request.param == "sentencepiece":
        steps = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        return trained(models.BPE(), trainers.BpeTrainer, steps)
    return trained(models.Unigram(), trainers.UnigramTrainer, None, pre_tokenizers.Metaspace())


@settings(max_examples=40)
@given(texts)
def test_the_pieces_join_to_the_whole(backend, text):
    joined = [token_id for run, _ in encode_in_pieces(backend, text) for token_id in run]
    assert joined == backend.encode(text, add_special_tokens=False).ids


def test_real_text_needs_memory_for_one_piece_only(backend, shared_data):
    text = (shared_data / "wikitext2_test.txt").read_bytes()[:100_000].decode("ascii", "ignore")
    with allowed(700 * PIECE_CHARACTERS):
        joined = [token_id for run, _ in encode_in_pieces(backend, text) for token_id in run]
    assert joined == backend.encode(text, add_special_tokens=False).ids


def test_a_text_that_cannot_be_cut_asks_for_more_memory(backend):
    with allowed(700 * PIECE_CHARACTERS), pytest.raises(AllowanceExceeded):
        list(encode_in_pieces(backend, " " * 100_000))

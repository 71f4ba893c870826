"""The tokenizer and its table of bytes, against transformers."""

import json
import sys
import threading

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from ebbtide.tokenizer.detokenizer import TokenPieces
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import InvalidRequestError, ModelLoadError
from tests.checkpoints import copy_checkpoint, edit_json, write_checkpoint, write_json

FRAGMENTS = [" ", "  ", "\n", "1", "23", "the", " cat", "é", "😀", "中", "<s>", "</s>", "<tool>"]
FRAGMENTS += ["<|im_start|>", "<|im_end|>", "'s", "café", "e\u0301", "'S", ".the", "q\u0301"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


def write_sentencepiece(folder, model_type="llama", **config):
    """The layout of Llama 2's and Mistral's tokenizers."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "c"), ("a", "t"), ("▁", "▁")]
    tokens += [*"▁thecas12", *("".join(pair) for pair in merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(tokens[:3])
    backend.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", {"model_type": model_type})
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "LlamaTokenizer"}
    write_json(folder / "tokenizer_config.json", names | config)


def write_with_tokens_only_in_the_config(folder):
    write_checkpoint(folder, weights=False)
    added = {
        "300": {"content": "<tool>", "special": False, "rstrip": True, "normalized": False},
        "301": {"content": "<s>", "special": True, "normalized": False},
    }
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=added,
        additional_special_tokens=["</s>"],
        add_bos_token=True,
    )


def write_older_layout(folder):
    write_checkpoint(folder, weights=False)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "</s>"}})
    write_json(folder / "added_tokens.json", {"</s>": 300})


def write_byte_level(folder, model_type, **config):
    write_checkpoint(folder, weights=False)
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", config)


def write_with_a_merged_mark(folder, model_type):
    """Qwen3.5's own class keeps a combining mark in its word, and the stated class does not."""
    write_byte_level(folder, model_type, tokenizer_class="Qwen2Tokenizer")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["q\xcc"] = len(model["vocab"])  # with the first byte of U+0301
    model["merges"].append(["q", "\xcc"])
    edit_json(folder / "tokenizer.json", model=model)


def write_vocabulary_and_merges(folder, model_type, **config):
    write_byte_level(folder, model_type, **config)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    write_json(folder / "added_tokens.json", {"<tool>": 300, "</s>": 301})


OPT_TOKENS = {"bos_token": "</s>", "eos_token": "</s>", "add_bos_token": True}
WRITERS = {
    "llama": write_sentencepiece,
    "legacy llama": lambda folder: write_sentencepiece(folder, legacy=True),
    "no prefix space": lambda folder: write_sentencepiece(folder, add_prefix_space=False),
    "mistral": lambda folder: write_sentencepiece(folder, "mistral"),
    "ministral": lambda folder: write_sentencepiece(folder, "ministral"),
    "mixtral": lambda folder: write_sentencepiece(folder, "mixtral"),
    "phi3": lambda folder: write_sentencepiece(folder, "phi3"),
    "gemma": lambda folder: write_sentencepiece(folder, "gemma2", tokenizer_class="GemmaTokenizer"),
    "qwen2": lambda folder: write_byte_level(folder, "qwen2", tokenizer_class="GPT2Tokenizer"),
    "qwen3.5": lambda folder: write_with_a_merged_mark(folder, "qwen3_5"),
    "qwen3.5's text": lambda folder: write_with_a_merged_mark(folder, "qwen3_5_text"),
    "granite": lambda folder: write_with_a_merged_mark(folder, "granitemoehybrid"),
    "gpt2": lambda folder: write_byte_level(folder, "gpt2"),
    "opt's merges": lambda folder: write_vocabulary_and_merges(folder, "opt", **OPT_TOKENS),
    "qwen3's merges": lambda folder: write_vocabulary_and_merges(folder, "qwen3"),
    "tokens in the config": write_with_tokens_only_in_the_config,
    "older layout": write_older_layout,
}


@pytest.fixture(scope="module", params=["smol", *WRITERS])
def pair(request, tmp_path_factory):
    if request.param == "smol":
        folder = request.getfixturevalue("smol_135m")
    else:
        folder = tmp_path_factory.mktemp("tokenizer")
        WRITERS[request.param](folder)
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(texts, st.booleans())
@example("Steps:\n\n1. add  23", True)
@example("<s>the</s> the<tool>  cat", False)
def test_ids_and_text_equal_transformers(pair, text, special):
    ours, theirs = pair
    token_ids = ours.encode(text, add_special_tokens=special)
    assert token_ids == theirs.encode(text, add_special_tokens=special)
    assert ours.decode(token_ids, special) == theirs.decode(token_ids, skip_special_tokens=special)
    assert ours.convert_ids_to_tokens(token_ids) == theirs.convert_ids_to_tokens(token_ids)


@given(texts)
def test_bytes_of_tokens_join_to_the_text_that_they_add(pair, text):
    ours, theirs = pair
    pieces = TokenPieces(ours.vocabulary, len(ours))
    prompt = ours.encode("the")
    token_ids = ours.encode(text, add_special_tokens=False)
    for skip, table in ((True, pieces.without_special), (False, pieces.with_special)):
        before = theirs.decode(prompt, skip_special_tokens=skip)
        added = b"".join(table[token_id] for token_id in token_ids).decode(errors="replace")
        assert before + added == theirs.decode(prompt + token_ids, skip_special_tokens=skip)


def test_attributes_equal_transformers(pair):
    ours, theirs = pair
    for name in ("eos_token", "eos_token_id", "bos_token_id", "pad_token_id", "vocab_size"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert len(ours) == len(theirs)
    assert ours.get_vocab() == ours.vocab == theirs.get_vocab()
    assert ours.get_added_vocab() == theirs.get_added_vocab()
    assert ours.model_max_length == theirs.model_max_length
    assert ours(["the cat", "a"]).input_ids == theirs(["the cat", "a"]).input_ids
    assert ours.tokenize("the cat") == theirs.tokenize("the cat")
    assert ours.convert_tokens_to_ids(["t", "e"]) == theirs.convert_tokens_to_ids(["t", "e"])
    assert ours.decode(np.array([70, 71])) == theirs.decode([70, 71])
    assert ours.decode(np.int64(70)) == ours.decode(np.array(70)) == theirs.decode(70)
    assert ours.batch_decode([[70]], clean_up_tokenization_spaces=False) == [theirs.decode(70)]


@given(texts, st.booleans(), st.integers(2, 8))
def test_truncation_equals_transformers_from_the_left(pair, text, special, max_length):
    ours, theirs = pair
    theirs.truncation_side = "left"  # as vLLM sets it
    options = {"add_special_tokens": special, "truncation": True, "max_length": max_length}
    assert ours(text, **options).input_ids == theirs(text, **options).input_ids


def test_gpt2s_vocabulary_and_merges_give_the_ids_of_its_tokenizer_json(gpt2, tmp_path):
    whole = Tokenizer(gpt2)
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json")).model.save(str(tmp_path))
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n\r\n"))
    text = "A naïve café's 1,024 ### #hashes\n\n  😀<|endoftext|>"
    assert Tokenizer(tmp_path).encode(text) == whole.encode(text)
    assert whole.encode(text) == AutoTokenizer.from_pretrained(gpt2).encode(text)
    assert whole.eos_token_id == 50256


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("merges.txt", "#version: 0.2\nĠ t\nĠ t h\n", "line 3"),
        ("merges.txt", "z z\n", "merge into a third"),
        ("merges.txt", "", "is empty"),
        ("vocab.json", "[]", "JSON object"),
        ("added_tokens.json", '{"<tool>": null}', "malformed"),
        ("config.json", '{"model_type": "llama"}', "Only GPT2Tokenizer and Qwen2Tokenizer"),
    ],
)
def test_a_broken_vocabulary_or_list_of_merges_is_named(tmp_path, name, content, cause):
    write_vocabulary_and_merges(tmp_path, "opt")
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(ModelLoadError, match=cause):
        Tokenizer(tmp_path)


def test_code_llamas_class_splits_text_as_in_transformers(tmp_path):
    write_sentencepiece(tmp_path, tokenizer_class="CodeLlamaTokenizer", legacy=True)
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in (" the cat", "<s>the</s> the  cat"):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("token_ids", [-1, [5, -100], [2**32], [1.5]])
def test_decoding_what_is_no_token_id_is_refused(tiny_llama, token_ids):
    tokenizer = Tokenizer(tiny_llama)
    for method in (tokenizer.decode, tokenizer.convert_ids_to_tokens):
        with pytest.raises(InvalidRequestError, match="token id"):
            method(token_ids)


def test_every_token_of_a_real_vocabulary_has_the_text_that_the_library_gives(smol_135m):
    tokenizer = Tokenizer(smol_135m)
    backend = tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))
    token_ids = range(len(tokenizer))
    expected = backend.decode_batch([[one] for one in token_ids], skip_special_tokens=False)
    assert list(map(TokenPieces(tokenizer.vocabulary, 0).text_of, token_ids)) == expected


def test_added_token_of_a_byte_level_tokenizer_is_its_own_spelling(tmp_path):
    write_checkpoint(tmp_path, weights=False)
    added = {"300": {"content": "café"}, "301": {"content": "中 文"}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    pieces = TokenPieces(Tokenizer(tmp_path).vocabulary, 0)
    assert [pieces.text_of(300), pieces.text_of(301)] == ["café", "中 文"]


def test_other_decoders_and_gaps_among_the_ids(tmp_path):
    backend = tokenizers.Tokenizer(models.WordPiece({"?": 0, "cat": 1, "##s": 5}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    backend.save(str(tmp_path / "tokenizer.json"))
    vocabulary = Tokenizer(tmp_path).vocabulary
    assert vocabulary.known.tolist() == [True, True, False, False, False, True]
    pieces = TokenPieces(vocabulary, 0)
    assert pieces.text_of(1) + pieces.text_of(5) == " cats"


def test_truncation_and_padding_left_in_the_file_are_ignored(tiny_llama, tmp_path):
    path = str(copy_checkpoint(tiny_llama, tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(path)
    assert Tokenizer(tmp_path).encode("0123456789") == Tokenizer(tiny_llama).encode("0123456789")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor_give_the_same_ids(tiny_llama, tmp_path, encoding):
    for path in copy_checkpoint(tiny_llama, tmp_path).glob("tokenizer*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    chat = [{"role": "user", "content": "the naïve cat"}]
    expected = Tokenizer(tiny_llama).apply_chat_template(chat)
    assert Tokenizer(tmp_path).apply_chat_template(chat) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", '{"model": ', "not a valid tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', "malformed"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [5]}', "malformed"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template"),
    ],
)
def test_damaged_file_is_named(tiny_llama, tmp_path, name, content, cause):
    (copy_checkpoint(tiny_llama, tmp_path) / name).write_text(content)
    with pytest.raises(ModelLoadError, match=cause):
        Tokenizer(tmp_path)


def test_lone_surrogate_is_refused(tiny_llama):
    with pytest.raises(InvalidRequestError, match=r"lone surrogate, U\+D83D, at character 2"):
        Tokenizer(tiny_llama).encode("a \ud83d")


def test_other_threads_run_while_a_long_text_is_encoded(tiny_llama):
    """With switching turned off, the watcher can only run if `encode` lets go of the GIL."""
    tokenizer = Tokenizer(tiny_llama)
    go, events = threading.Event(), []
    watcher = threading.Thread(target=lambda: (go.wait(), events.append("watcher ran")))
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        tokenizer.encode("the red cat " * 50_000)
        events.append("encoded")
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
    assert events == ["watcher ran", "encoded"]

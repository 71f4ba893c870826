"""A folder whose only tokenizer is tokenizer.model, against SentencePiece and transformers."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from ebbtide import LLM, SamplingParams
from ebbtide.tokenizer.files import read_tokenizer_files
from ebbtide.types.errors import ModelLoadError
from tests.checkpoints import write_checkpoint

LINES = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
LIKE_LLAMA = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "allow_whitespace_only_pieces": True,
}
TEXTS = [line.strip() for line in LINES[:60]]
TEXTS += ["a   b      c  ", "naïve ☃ 日本語\n\tend", "ﬁne ①", "x<tool>y", ""]


def train(folder, config=None, **options):
    written = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 500, "user_defined_symbols": ["<tool>"]} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=written, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (None, LIKE_LLAMA),
        (None, {}),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, LIKE_LLAMA),
        ({"tokenizer_class": "GemmaTokenizer"}, LIKE_LLAMA | {"add_dummy_prefix": False}),
        ({"tokenizer_class": "InternLM2Tokenizer"}, LIKE_LLAMA | {"add_dummy_prefix": False}),
    ],
)
def test_ids_and_text_are_those_of_sentencepiece(tmp_path, config, options):
    theirs = train(tmp_path, config, **options)
    files = read_tokenizer_files(tmp_path)
    assert files.named_tokens["eos_token"] == "</s>"
    for text in TEXTS:
        ids = files.backend.encode(text).ids
        assert ids == theirs.encode(text, add_bos=True), text
        if theirs.unk_id() not in ids:
            assert files.backend.decode(ids) == theirs.decode(ids)


def test_special_and_added_tokens_are_those_of_transformers(tmp_path):
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "legacy": False}
    config["added_tokens_decoder"] = {"500": {"content": "<|im_end|>", "special": True}}
    train(tmp_path, config, **LIKE_LLAMA)
    ours, theirs = read_tokenizer_files(tmp_path).backend, AutoTokenizer.from_pretrained(tmp_path)
    for text in ("<s>the work<|im_end|>\nof any</s> kind", " a <tool> b"):
        assert ours.encode(text).ids == theirs.encode(text)


SPACES = ["▁▁", "▁▁▁", "▁▁▁▁", "\n\n"]  # which Gemma has as user-defined pieces


@pytest.mark.parametrize(
    ("config", "has_prefix"),
    [(None, True), (None, False), ({"tokenizer_class": "GemmaTokenizer"}, False)],
)
def test_leading_spaces_and_user_defined_runs_of_them_are_sentencepieces(
    tmp_path, config, has_prefix
):
    options = {"user_defined_symbols": [*SPACES, "<tool>"], "add_dummy_prefix": has_prefix}
    theirs = train(tmp_path, config, **LIKE_LLAMA, **options)
    ours, draw = read_tokenizer_files(tmp_path).backend, random.Random(0)
    words = [" ", "  ", "   the", "\n", "work", "<tool>", "é", "of "]
    for text in ("".join(draw.choices(words, k=3)) for _ in range(300)):
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True), repr(text)


@pytest.mark.parametrize("legacy", [{}, {"legacy": True}, {"legacy": False}], ids=str)
def test_without_a_class_renamed_pieces_and_spaces_are_those_of_transformers(tmp_path, legacy):
    config = {"tokenizer_class": "TokenizersBackend", "add_bos_token": False} | legacy
    config["added_tokens_decoder"] = {"3": {"content": "<|im_end|>", "special": True}}
    train(tmp_path, config, **LIKE_LLAMA, user_defined_symbols=["[UNUSED_0]", "<tool>"])
    ours, theirs = read_tokenizer_files(tmp_path).backend, AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("<|im_end|>").ids == [3]
    for text in ("<s>the work<|im_end|>\nof any</s> kind", " a <tool>b", "<tool>the[UNUSED_0]"):
        assert ours.encode(text).ids == theirs.encode(text), text


def test_a_model_with_only_that_file_takes_and_gives_text(tmp_path):
    write_checkpoint(tmp_path, vocab_size=500)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    theirs = train(tmp_path, **LIKE_LLAMA)
    words = [at for at in range(500) if theirs.id_to_piece(at).lstrip("▁").isalpha()]
    params = SamplingParams(max_tokens=12, allowed_token_ids=words, seed=0)
    with LLM(tmp_path) as llm:
        (output,) = llm.generate("the work", params)
    assert output.prompt_token_ids == theirs.encode("the work", add_bos=True)
    all_ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    assert "the work" + output.outputs[0].text == theirs.decode(all_ids)


def test_what_is_not_read_is_refused_by_name(tmp_path):
    train(tmp_path, model_type="unigram", vocab_size=200)
    with pytest.raises(ModelLoadError, match="UNIGRAM"):
        read_tokenizer_files(tmp_path)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # tiktoken's, as Llama 3 has
    with pytest.raises(ModelLoadError, match="not a whole SentencePiece model"):
        read_tokenizer_files(tmp_path)


def test_a_damaged_file_loads_or_is_refused(tmp_path):
    train(tmp_path, **LIKE_LLAMA)
    path, draw = tmp_path / "tokenizer.model", random.Random(0)
    whole = path.read_bytes()
    for cut in draw.sample(range(len(whole)), 50):
        path.write_bytes(whole[:cut])
        with pytest.raises(ModelLoadError, match=r"tokenizer\.model"):
            read_tokenizer_files(tmp_path)
    outcomes = set()
    for at in draw.sample(range(len(whole)), 150):
        path.write_bytes(whole[:at] + bytes([draw.randrange(256)]) + whole[at + 1 :])
        try:
            outcomes.add(bool(read_tokenizer_files(tmp_path).backend.encode("the work").ids))
        except ModelLoadError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_damaged_normaliser_is_refused_before_any_text_meets_it(tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("65\tE9\n31 32\t61\n")  # e to é, and 12 to a
    train(tmp_path, normalization_rule_tsv=str(rules))
    path, outcomes = tmp_path / "tokenizer.model", set()
    proto = ModelProto.FromString(path.read_bytes())
    table = proto.normalizer_spec.precompiled_charsmap
    del proto.pieces[50:]
    in_use = [word for word in range(0, len(table), 4) if any(table[word + 1 : word + 4])]
    for at in (at for word in in_use for at in range(word, min(word + 4, len(table)))):
        changed = table[:at] + bytes([table[at] ^ 0x41]) + table[at + 1 :]
        proto.normalizer_spec.precompiled_charsmap = changed
        path.write_bytes(proto.SerializeToString())
        try:
            outcomes.add(bool(read_tokenizer_files(tmp_path).backend.encode("the 12 é").ids))
        except ModelLoadError as error:
            outcomes.add(str(error).partition(" has ")[2][:20])
    assert outcomes == {True, "a damaged normaliser"}

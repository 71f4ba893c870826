"""Encoders' tokenizers give transformers' ids from whichever files a checkpoint has."""

import io
import shutil

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from ebbtide.tokenizer.files import read_tokenizer_files
from ebbtide.tokenizer.gguf import read_gguf_tokenizer
from ebbtide.weights.gguf.model import open_gguf
from tests.checkpoints import write_json
from tests.conftest import hub_folder
from tests.gguf_files import write_gguf
from tests.pooling_models import MINILM

TEXTS = ["Héllo,  Wörld! ", " unaffable\ttides\n東京 ﬁg ☃", "", "a [SEP] b </s> c", "##x ▁y"]


def assert_like(backend, oracle, texts=TEXTS):
    for text in texts:
        assert backend.encode(text).ids == oracle(text).input_ids
    ours, expected = backend.encode(*TEXTS[:2]), oracle(*TEXTS[:2], return_token_type_ids=True)
    assert (ours.ids, ours.type_ids) == (expected.input_ids, expected.token_type_ids)


@pytest.fixture(scope="module")
def words():
    vocab = read_tokenizer_files(hub_folder(MINILM)).backend.get_vocab()
    return sorted(vocab, key=vocab.get)


@pytest.fixture(scope="module")
def xlm_r(tmp_path_factory):
    folder, written = tmp_path_factory.mktemp("xlm-r"), io.BytesIO()
    options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    sentences = iter(["Héllo Wörld, the tides and a fig", "unaffable tides!"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, **options
    )
    (folder / "sentencepiece.bpe.model").write_bytes(written.getvalue())
    write_json(folder / "config.json", {"model_type": "xlm-roberta"})
    return folder


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("bert", {}), ("bert", {"do_lower_case": False}), ("mpnet", {"strip_accents": False})],
    ids=str,
)
def test_vocab_txt_alone_will_do(tmp_path, words, model_type, config):
    markers = ["<s>", "</s>", "<pad>", "<mask>"] * (model_type == "mpnet")
    text = "\n".join([*words, *markers]) + "\n"
    (tmp_path / "vocab.txt").write_text(text)
    write_json(tmp_path / "config.json", {"model_type": model_type})
    write_json(tmp_path / "tokenizer_config.json", config)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_like(read_tokenizer_files(tmp_path).backend, oracle)


def test_the_config_wins_over_tokenizer_json_as_in_transformers(tmp_path):
    shutil.copyfile(hub_folder(MINILM) / "tokenizer.json", tmp_path / "tokenizer.json")
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    write_json(tmp_path / "tokenizer_config.json", config)
    assert_like(read_tokenizer_files(tmp_path).backend, AutoTokenizer.from_pretrained(tmp_path))


def test_xlm_rs_sentencepiece_file_alone_will_do(xlm_r):
    assert_like(read_tokenizer_files(xlm_r).backend, AutoTokenizer.from_pretrained(xlm_r))


def test_a_gguf_files_wordpiece_is_its_sources(tmp_path, words):
    is_control = [word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") for word in words]
    tokens = [
        word if control else word[2:] if word.startswith("##") else f"▁{word}"
        for word, control in zip(words, is_control, strict=True)
    ]
    metadata = {"general.architecture": "bert", "tokenizer.ggml.model": "bert"}
    metadata["tokenizer.ggml.tokens"] = tokens
    metadata["tokenizer.ggml.token_type"] = [3 if each else 1 for each in is_control]
    backend = read_gguf_tokenizer(open_gguf(write_gguf(tmp_path / "a.gguf", metadata, {}))).backend
    assert_like(backend, AutoTokenizer.from_pretrained(hub_folder(MINILM)))


def test_a_gguf_files_unigram_is_its_sources(tmp_path, xlm_r):
    proto = ModelProto.FromString((xlm_r / "sentencepiece.bpe.model").read_bytes())
    pieces = proto.pieces[3:]
    own = {
        "model": "t5",
        "tokens": ["<s>", "<pad>", "</s>", "<unk>", *(each.piece for each in pieces)],
        "scores": [0.0] * 4 + [each.score for each in pieces],
        "token_type": [3, 3, 3, 2] + [1] * len(pieces),
        "precompiled_charsmap": list(proto.normalizer_spec.precompiled_charsmap),
        **{"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3},
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    file = write_gguf(tmp_path / "a.gguf", metadata | {"general.architecture": "bert"}, {})
    assert_like(read_gguf_tokenizer(open_gguf(file)).backend, AutoTokenizer.from_pretrained(xlm_r))

"""A model's files: GGUF, safetensors, and the JSON of a checkpoint and of its tokenizer."""

import contextlib
import io
import itertools
import json
import math
import os
import struct
import zlib

from google.protobuf import json_format
from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ebbtide import LLM, SamplingParams
from ebbtide.backends.device import Device
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.loader import loader_for, open_backend
from ebbtide.models.build import pooling_info
from ebbtide.tokenizer.tokenizer import load_tokenizer
from ebbtide.weights.files import locate_model
from ebbtide.weights.gguf.blocks import TYPES
from ebbtide.weights.gguf.model import open_gguf
from ebbtide.weights.safetensors_file import open_safetensors
from ebbtide.weights.stored import FLOAT_TYPES
from fuzz.target import NotAnInputError, Target, as_object, as_seeds
from tests.checkpoints import CHAT_TEMPLATE, write_checkpoint
from tests.pooling_models import write_encoder, write_modules

_TEXT = "Hello a b  ab é 12\n<s>"
_MOST_BYTES_TO_RUN = 8 * 2**20
_ONE_IN = 16  # of the models that are small enough, since running takes far longer than reading
SIZES = {
    **{"vocab_size": 12, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"max_position_embeddings": 64, "eos_token_id": 2},
}
_CONFIGS = (
    {"architectures": ["LlamaForCausalLM"], "rope_scaling": {"type": "linear", "factor": 2}},
    {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "llama3", "factor": 8}
        | {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32},
    },
    {"model_type": "mixtral", "sliding_window": 5, "num_local_experts": 3},
    {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}},
    {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 8},
    {"model_type": "gemma2", "layer_types": ["sliding_attention"], "sliding_window": 5},
    {"model_type": "gemma3", "text_config": {"rope_local_base_freq": 100, "sliding_window": 5}},
    {
        "model_type": "phi3",
        "partial_rotary_factor": 0.25,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [2, 3]},
    },
    {"model_type": "opt", "ffn_dim": 32, "word_embed_proj_dim": 16},
    {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64},
    {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "a"}},
    {"model_type": "modernbert", "local_attention": 4, "matryoshka_dimensions": [8]},
    {"architectures": ["Qwen3Model"], "is_causal": False, "classifier_from_token": ["a", "b"]},
)
_GGUF_KEYS = {
    **{"context_length": 64, "embedding_length": 32, "feed_forward_length": 32, "block_count": 1},
    **{"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5},
}
_GGUF_TOKENS = {
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<0x0A>"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 6],
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}
_BYTE_LEVEL = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["a b"]}
_SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.5] * 8}
_ENCODER_KEYS = {"attention.layer_norm_epsilon": 1e-5, "attention.causal": False, "pooling_type": 1}
_ENCODER_TOKENS = {"tokenizer.ggml.unknown_token_id": 0, "tokenizer.ggml.bos_token_id": 1}
_GGUF_MODELS = (
    ("llama", {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}, _SENTENCEPIECE),
    ("llama", {"expert_count": 2, "expert_used_count": 1}, _BYTE_LEVEL),
    ("qwen3", {"attention.key_length": 16}, _BYTE_LEVEL | {"tokenizer.ggml.pre": "qwen2"}),
    ("gemma2", {"attention.sliding_window_pattern": [True]}, _SENTENCEPIECE),
    ("gemma3", {"attention.sliding_window": 5}, _SENTENCEPIECE | {"general.sampling.temp": 0.5}),
    (
        "gemma3",
        {"rope.global.freq_base": 1e6, "mm.tokens_per_image": 4},
        _SENTENCEPIECE,
    ),  # Ollama's
    ("phi3", {"rope.dimension_count": 8}, _SENTENCEPIECE | {"general.name": "Phi-3"}),
    ("gpt2", {"attention.layer_norm_epsilon": 1e-5}, _BYTE_LEVEL),
    ("bert", _ENCODER_KEYS, _ENCODER_TOKENS | {"tokenizer.ggml.model": "bert"}),
    ("bert", _ENCODER_KEYS, _ENCODER_TOKENS | _SENTENCEPIECE | {"tokenizer.ggml.model": "t5"}),
)
# By name: the type's number, the bytes of 32 weights, and the shape.
GGUF_TENSORS = {
    "token_embd.weight": (8, 34, 8, 32),
    "output_norm.weight": (0, 128, 32),
    "blk.0.attn_norm.weight": (1, 64, 32),
    "blk.0.ffn_norm.weight": (30, 64, 32),
    **{f"blk.0.attn_{part}.weight": (2, 18, 32, 32) for part in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{part}.weight": (3, 20, 32, 32) for part in ("gate", "up", "down")},
}
_clock = itertools.count(1)


@contextlib.contextmanager
def gguf_file(folder):
    """A model whose rows hold every type is too large to mutate, so some seeds are one tensor."""

    def parse(data):
        write_input(path := folder / "model.gguf", data)
        if len(tensors := open_gguf(path).tensors) != 1:
            return load(data)
        (tensor,) = tensors.values()
        return tensor.read(0, tensor.shape[0])

    seeds = [gguf_bytes(gguf_metadata_of(*_GGUF_MODELS[0]))]
    for number, stored in TYPES.items():
        seeds.append(gguf_bytes({}, {"w": (number, stored.num_bytes(256) / 8, 2, 256)}))
    with _loader(folder / "model.gguf") as load:
        yield Target(parse, seeds, ["weights/gguf/*.py"])


@contextlib.contextmanager
def gguf_metadata(folder):
    """The input is the metadata as JSON, so that every file is well formed."""

    def parse(data):
        try:
            content = gguf_bytes(as_object(data))
        except (struct.error, TypeError, OverflowError, UnicodeEncodeError):
            raise NotAnInputError("GGUF cannot hold this") from None
        load(write_input(folder / "model.gguf", content))

    seeds = as_seeds(*(gguf_metadata_of(*model) for model in _GGUF_MODELS))
    with _loader(folder / "model.gguf", load_format="dummy") as load:
        yield Target(parse, seeds, ["weights/gguf/*.py", "tokenizer/gguf*.py"])


@contextlib.contextmanager
def safetensors(folder):
    """An input that starts as JSON does is a header, and gets its length and 32 bytes of data."""

    def whole_file(header):
        return len(header).to_bytes(8, "little") + header + bytes(32)

    def parse(data):
        path = folder / "model.safetensors"
        write_input(path, whole_file(data) if data.startswith(b"{") else data)
        for tensor in open_safetensors(path).values():
            # A model asks only for floats, and for shapes that its config allows.
            if tensor.type.name in FLOAT_TYPES and tensor.shape and all(tensor.shape):
                assert tensor.read(0, tensor.shape[0]).shape == tensor.shape

    [header] = as_seeds(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
            "b": {"dtype": "F32", "shape": [3], "data_offsets": [16, 28]},
            "c": {"dtype": "I8", "shape": [4], "data_offsets": [28, 32]},
        }
    )
    yield Target(parse, [header, whole_file(header)], ["weights/s*.py"])


@contextlib.contextmanager
def model_config(folder):
    """config.json. Its keys `generation` and `overrides` go to those files and that setting."""

    def parse(data):
        write_input(folder / "config.json", data)
        parts = {}
        with contextlib.suppress(NotAnInputError):
            parts = as_object(data)
        write_input(
            folder / "generation_config.json", json.dumps(parts.get("generation", {})).encode()
        )
        load(data, hf_overrides=parts.get("overrides"))

    more = {"generation": {"top_k": 5, "eos_token_id": [1]}, "overrides": {"rope_theta": 500}}
    seeds = as_seeds(SIZES | _CONFIGS[0] | more, *(SIZES | config for config in _CONFIGS))
    with _loader(folder, load_format="dummy", skip_tokenizer_init=True) as load:
        yield Target(parse, seeds, ["models/**/*.py", "weights/generation.py"])


@contextlib.contextmanager
def sentence_files(folder):
    """The input has the content of sentence-transformers' files, and of a vocab.txt."""
    write_modules(write_encoder(folder), dense=[8], prompts={"query": "a"}, max_seq_length=9)
    (folder / "tokenizer.json").unlink()
    paths = [path for path in folder.rglob("*.json") if path != folder / "config.json"]
    seed = {path.relative_to(folder).as_posix(): json.loads(path.read_text()) for path in paths}
    seed["vocab.txt"] = "[UNK]\na\n##b\n"

    def parse(data):
        files = as_object(data)
        for name in seed:
            (folder / name).unlink(missing_ok=True)
            if name in files:
                is_text = name.endswith(".txt") and isinstance(files[name], str)
                text = files[name] if is_text else json.dumps(files[name])
                write_input(folder / name, text.encode(errors="surrogatepass"))
        load(data)

    with _loader(folder, load_format="dummy") as load:
        yield Target(parse, as_seeds(seed), ["models/pooling/*.py", "weights/sentence_modules.py"])


@contextlib.contextmanager
def tokenizer_files(folder):
    """The input has the content of each file that we read ourselves, and of the shards' index."""
    write_checkpoint(folder, shards=2)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] = dict(list(index["weight_map"].items())[9:12])
    kept = (folder / "tokenizer.json").read_bytes()
    token = {"content": "<s>", "lstrip": False, "special": True}
    config = {"bos_token": token, "eos_token": "b", "add_bos_token": True, "model_max_length": 9}
    config["chat_template"] = [{"name": "default", "template": CHAT_TEMPLATE}]
    newer = config | {"added_tokens_decoder": {"300": token}, "tokenizer_class": "LlamaTokenizer"}
    older = {
        "tokenizer_config.json": config | {"tokenizer_class": "GPT2Tokenizer"},
        "vocab.json": {"a": 0, "b": 1, "ab": 2},
        "merges.txt": "#version: 0.2\na b\n",
        "added_tokens.json": {"<s>": 3},
        "special_tokens_map.json": {"additional_special_tokens": ["<s>"]},
    }
    usual = {"tokenizer_config.json": newer, "chat_template.json": {"chat_template": "{{ a }}"}}
    usual["model.safetensors.index.json"] = index

    def parse(data):
        files = as_object(data)
        for name in (*older, *usual, "tokenizer.json"):
            (folder / name).unlink(missing_ok=True)
            if name in files and name != "tokenizer.json":
                is_text = name.endswith(".txt") and isinstance(files[name], str)
                text = files[name] if is_text else json.dumps(files[name])
                (folder / name).write_bytes(text.encode(errors="surrogatepass"))
        if "vocab.json" not in files:
            (folder / "tokenizer.json").write_bytes(kept)
        settings = EngineSettings.from_keywords(model=folder)
        _use_tokenizer(locate_model(settings.model, with_weights=True), settings)

    yield Target(parse, as_seeds(older, usual), ["tokenizer/*.py"])


@contextlib.contextmanager
def tokenizer_model(folder):
    """SentencePiece's file. An input that starts as JSON does is the same message in that form."""
    write_checkpoint(model := folder / "model")
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").unlink()
    (rules := folder / "rules.tsv").write_text("E9\t65\n31 32\t61\n")  # é to e, and 12 to a

    def parse(data):
        if data.startswith(b"{"):
            try:
                data = json_format.ParseDict(as_object(data), ModelProto()).SerializeToString()
            except (json_format.ParseError, RecursionError):
                raise NotAnInputError("not such a message") from None
        write_input(model / "tokenizer.model", data)
        settings = EngineSettings.from_keywords(model=model)
        _use_tokenizer(locate_model(settings.model, with_weights=True), settings)

    SentencePieceTrainer.train(
        sentence_iterator=iter([_TEXT]),
        model_writer=(written := io.BytesIO()),
        normalization_rule_tsv=str(rules),
        **{"model_type": "bpe", "vocab_size": 20, "user_defined_symbols": ["b"], "minloglevel": 2},
    )
    described = json_format.MessageToDict(ModelProto.FromString(written.getvalue()))
    yield Target(parse, [written.getvalue(), *as_seeds(described)], ["tokenizer/sentencepiece.py"])


@contextlib.contextmanager
def _loader(model, **fixed):
    """Yields a function that reads and sizes the model, and sometimes runs it."""
    fixed |= {"device": "cpu", "num_threads": 1, "max_num_seqs": 2, "max_num_batched_tokens": 16}

    def load(data, **keywords):
        settings = EngineSettings.from_keywords(model=model, **fixed, **keywords)
        files = locate_model(settings.model, with_weights=True)
        needs = loader_for(backend, "model", settings, files).size(16)
        _use_tokenizer(files, settings)
        if needs.weights <= _MOST_BYTES_TO_RUN and zlib.crc32(data) % _ONE_IN == 0:
            with LLM(model, **fixed, **keywords, memory_limit="512MiB") as llm:
                if info := pooling_info(files, settings.model):
                    prompt = {"prompt_token_ids": [0]}
                    llm.encode(prompt, pooling_task=info.tasks[0], use_tqdm=False)
                else:
                    llm.generate([0] * 9, SamplingParams(max_tokens=2, logprobs=1), use_tqdm=False)

    backend = open_backend(EngineSettings.from_keywords("-", **fixed), Device.cpu())
    with contextlib.closing(backend):
        yield load


def _use_tokenizer(files, settings):
    if tokenizer := load_tokenizer(files, settings):
        tokenizer.decode(tokenizer.encode(_TEXT))
        assert len(tokenizer.vocabulary.offsets)
        if tokenizer.chat_template:
            tokenizer.apply_chat_template([{"role": "user", "content": _TEXT}])


def write_input(path, data):
    """With a time of its own, or the file would be taken for the one before."""
    path.write_bytes(data)
    os.utime(path, (0, next(_clock)))
    return data


def gguf_metadata_of(architecture, keys, tokenizer):
    own = {f"{architecture}.{key}": value for key, value in (_GGUF_KEYS | keys).items()}
    return {"general.architecture": architecture} | own | _GGUF_TOKENS | tokenizer


def gguf_bytes(metadata, tensors=GGUF_TENSORS):
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        kind, content = _gguf_value(value)
        header += _gguf_value(key)[1] + struct.pack("<I", kind) + content
    offset = 0
    for name, (kind, block_bytes, *shape) in tensors.items():
        header += _gguf_value(name)[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        offset += math.ceil(math.prod(shape) // 32 * block_bytes / 32) * 32
    return header + bytes(-len(header) % 32 + offset)


def _gguf_value(value):
    """Its type's number, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [_gguf_value(item) for item in value]
        head = struct.pack("<IQ", items[0][0] if items else 8, len(items))
        return 9, head + b"".join(content for _, content in items)
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, int):
        return (10, struct.pack("<Q", value)) if value >= 0 else (11, struct.pack("<q", value))
    return 12, struct.pack("<d", value)

"""What a classifier's or a reranker's config says: labels, activation, and tokens as answers."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.pooling.model import OutputActivation
from ebbtide.models.tensors import Tensors
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Linear
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.tokens import TOKENS
from ebbtide.weights.json_files import Fields
from ebbtide.weights.stored import StoredFile
from ebbtide.weights.views import rows_of

MAX_LABELS = 2**16
_MAX_ANSWERS = 256
_ACTIVATIONS: dict[str, OutputActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}
# The prompt that Qwen3-Reranker was trained with. A query that has its own is left as it is.
QWEN3_RERANKER_TEMPLATE = """\
{%- set query = (messages | selectattr("role", "eq", "query") | first).content -%}
{%- set document = (messages | selectattr("role", "eq", "document") | first).content -%}
{%- set system = messages[0].content if messages[0].role == "system" else "" -%}
{%- set usual = "Given a web search query, retrieve relevant passages that answer the query" -%}
{%- if query.startswith("<|im_start|>") -%}
{{- query ~ document -}}
{%- else -%}
{{- "<|im_start|>system\\nJudge whether the Document meets the requirements based on the Query " -}}
{{- "and the Instruct provided. Note that the answer can only be \\"yes\\" or \\"no\\"." -}}
{{- "<|im_end|>\\n<|im_start|>user\\n<Instruct>: " ~ (instruction or system or usual) -}}
{{- "\\n<Query>: " ~ query ~ "\\n<Document>: " ~ document -}}
{{- "<|im_end|>\\n<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n" -}}
{%- endif -%}"""


def read_labels(config: Config) -> tuple[str, ...]:
    named = config.part("id2label").values
    count = config.integer("num_labels", 1, MAX_LABELS, default=len(named) or 2)
    by_id = {str(key): str(label) for key, label in named.items()}
    return tuple(by_id.get(str(index), f"LABEL_{index}") for index in range(count))


def read_activation(config: Config, saved: Fields, num_labels: int) -> OutputActivation:
    """`saved` is config_sentence_transformers.json."""
    places = (
        (saved, "activation_fn"),
        (config.part("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for holder, key in [(holder, key) for holder, key in places if holder.has(key)]:
        path = str(holder.get(key))
        if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
            raise holder.wrong(key, f"torch's {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]
    problem = config.get("problem_type")
    if problem == "regression":
        return "identity"
    return "sigmoid" if num_labels == 1 or problem == "multi_label_classification" else "softmax"


@dataclass(frozen=True)
class Answers:
    """Tokens whose logits, after an input's last token, are its scores."""

    tokens: Sequence[str | int]
    is_difference: bool  # they are yes and no, and the score is the first less the second

    @classmethod
    def read(cls, config: Config, files: ModelFiles) -> "Answers | None":
        """From vLLM's keys in the config, or from sentence-transformers' module."""
        is_qwen = config.boolean("is_original_qwen3_reranker", False)
        config.require("method", "from_2_way_softmax", "no_post_processing")
        is_difference = is_qwen or config.get("method") == "from_2_way_softmax"
        key = "classifier_from_token"
        if (tokens := config.get(key, ["no", "yes"] if is_qwen else None)) is not None:
            counts = (2,) if is_difference else range(1, _MAX_ANSWERS + 1)
            is_listed = isinstance(tokens, list | tuple) and len(tokens) in counts
            if not (is_listed and all(isinstance(each, str) for each in tokens)):
                raise config.wrong(key, 'a list of tokens, such as ["no", "yes"]')
            return cls(tokens[::-1] if is_difference else tokens, is_difference)
        modules = files.sentence.modules if files.sentence else ()
        if [module.kind for module in modules] != ["LogitScore"]:
            return None
        saved = modules[0].config
        keys = ["true_token_id", *["false_token_id"] * saved.has("false_token_id")]
        ids = [saved.integer(key, 0, config.vocab_size - 1) for key in keys]
        return cls(ids, len(ids) == 2)

    @property
    def labels(self) -> tuple[str, ...]:
        if self.is_difference or len(self.tokens) == 1:
            return ("LABEL_0",)
        return tuple(map(str, self.tokens))

    def logits(self, decoder: DecoderSpec, files: ModelFiles, tensors: Tensors, x: Op) -> Op:
        """`tensors` are those under the decoder's prefix."""
        if decoder.logit_softcap is not None:
            raise ModelLoadError(f"{files.name} caps its logits, so they cannot be its scores.")
        whole = Tensors(tensors.checkpoint)
        name = max(decoder.names.heads, key=whole.has)
        if decoder.tied_embeddings and not whole.has(name):
            whole, name = tensors, decoder.names.embedding
        head = whole.weight(name, decoder.vocab_size, x.width)
        ids = _ids_of(self.tokens, files) if files.weight_files else range(len(self.tokens))
        if max(ids) >= decoder.vocab_size:
            raise ModelLoadError(f"{files.name} has no logit for token {max(ids):,}.")
        rows = tuple(rows_of(head, at, at + 1) for at in ids)
        return MatMul(x, Linear(rows, role="pooler"), scale=decoder.logit_scale)


def _ids_of(tokens: Sequence[str | int], files: ModelFiles) -> list[int]:
    texts = {each for each in tokens if isinstance(each, str)}
    known = _look_up(texts, files) if texts else {}
    for text in texts - known.keys():
        raise ModelLoadError(f"the answer {shown(text)} is not one token of {files.name}.")
    return [known[each] if isinstance(each, str) else each for each in tokens]


def _look_up(texts: set[str], files: ModelFiles) -> dict[str, int]:
    """A whole tokenizer would take memory that the engine's process has no line for."""
    if files.gguf is not None:
        listed = files.gguf.array(TOKENS, of_strings=True).strings()
        return {text: listed.index(text) for text in texts.intersection(listed)}
    path = files.folder / layout.TOKENIZER
    file = StoredFile.at(path)
    content = file.start(min(file.size, layout.MAX_TOKENIZER_BYTES)).removeprefix(codecs.BOM_UTF8)
    try:
        stored = msgspec.json.decode(content, type=_TokenizerFile)
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"{path} has no vocabulary to find the answers in: {error}.") from None
    known = stored.model.vocab | {each.content: each.id for each in stored.added_tokens}
    return {text: known[text] for text in texts & known.keys() if known[text] >= 0}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int]


class _TokenizerFile(msgspec.Struct):
    model: _Vocabulary
    added_tokens: list[_AddedToken] = []


def template_kwargs(transformer: Fields) -> dict[str, Any] | None:
    """None unless sentence-transformers puts the model's inputs through its chat template."""
    if not transformer.part("modality_config").has("message"):
        return None
    return dict(transformer.part("processing_kwargs").part("chat_template").values)

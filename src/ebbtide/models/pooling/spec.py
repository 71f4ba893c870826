"""Decides what a pooling model computes, from its configs and the settings, and traces it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from ebbtide.config.model import ModelSettings
from ebbtide.config.pooling import PoolerConfig, read_pooler_config
from ebbtide.models.config import MAX_WIDTH
from ebbtide.models.decoder import Stage
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.rope import MAX_CONTEXT
from ebbtide.models.pooling import classifier
from ebbtide.models.pooling.backbone import Backbone
from ebbtide.models.pooling.classifier import Answers
from ebbtide.models.pooling.embedder import Embedder, TensorsOf, read_gguf_modules, read_modules
from ebbtide.models.pooling.layers import Dense
from ebbtide.models.pooling.model import Finish, PoolingModel
from ebbtide.models.pooling.reading import Reading
from ebbtide.models.tensors import Tensors
from ebbtide.ops.encoder import Encoder, Pool, PoolKind
from ebbtide.ops.trace import Op
from ebbtide.types.errors import SettingsError
from ebbtide.types.pooling import PoolingInfo, PoolingTask
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.json_files import Fields, is_whole_number, read_optional_fields
from ebbtide.weights.sentence_modules import Module, transformer_config

_POOLING_TYPES: dict[str | None, PoolKind] = {"CLS": "cls", "LAST": "last", "MEAN": "mean"}
# Keys of config.json that one kind of head reads, and that mean nothing to another.
HEAD_KEYS = (
    *("num_labels", "_num_labels", "sentence_transformers", "sbert_ce_default_activation_function"),
    *("use_sep_token", "use_pad_token", "head_dtype", "is_matryoshka", "matryoshka_dimensions"),
)
# Older checkpoints saved these tables, which follow from the config.
_DERIVED = r".*embeddings\.(position_ids|token_type_ids)"


class Head(NamedTuple):
    info: PoolingInfo
    finish: Finish
    # Takes the last hidden state, the tensors under the backbone's prefix, and any others.
    trace: Callable[[Op, Tensors, TensorsOf], dict[PoolingTask, Op]]


@dataclass(frozen=True)
class PoolingSpec:
    backbone: Backbone
    head: Head
    usual_length: int

    def trace(
        self, checkpoint: Checkpoint, open_module: Callable[[Module], Checkpoint]
    ) -> PoolingModel:
        """Takes every tensor, and sees that none is left over."""
        backbone, info, opened = self.backbone, self.head.info, [checkpoint]

        def tensors_of(module: Module | None) -> Tensors:
            if module is None:
                return Tensors(checkpoint)
            opened.append(open_module(module))
            return Tensors(opened[-1])

        checkpoint.rename_endings({".gamma": ".weight", ".beta": ".bias"})  # TensorFlow's names
        checkpoint.pass_over(f"{_DERIVED}|{backbone.other_heads}")
        tensors = backbone.tensors_in(checkpoint)
        outputs = self.head.trace(backbone.trace(tensors), tensors, tensors_of)
        for each in opened:
            each.finish()
        encoder = Encoder({task: op for task, op in outputs.items() if task in info.widths})
        sizes = backbone.vocab_size, backbone.context, self.usual_length
        return PoolingModel(encoder, info, self.head.finish, *sizes, backbone.padding_id)


class SpecReader:
    def __init__(self, files: ModelFiles, settings: ModelSettings, reading: Reading) -> None:
        self.notices: list[str] = []
        self._files = files
        self._convert = settings.convert
        self._reading = reading
        self._config, self._backbone = reading.config, reading.backbone
        self._pooler = pooler = read_pooler_config(settings.pooler_config)
        self._asked_pooling = _POOLING_TYPES.get(pooler.seq_pooling_type or pooler.pooling_type)
        self._saved = self._transformer = Fields({}, "")
        if files.sentence is not None:
            self._saved = files.sentence.model_config
            self._transformer = transformer_config(files.folder)

    def read(self) -> PoolingSpec:
        head = self._head()
        info = _with_pooler_config(self._with_texts(head.info), self._pooler, self._files.name)
        finish = head.finish
        if finish.activation != "normalize":
            mean, sigma = self._pooler.logit_mean or 0.0, self._pooler.logit_sigma or 1.0
            finish = replace(finish, logit_mean=mean, logit_sigma=sigma)
        elif (self._pooler.logit_mean, self._pooler.logit_sigma) != (None, None):
            raise SettingsError(f"pooler_config: {self._files.name} has no logits to calibrate.")
        return PoolingSpec(self._backbone, Head(info, finish, head.trace), self._usual_length())

    def _head(self) -> Head:
        files, saved_head = self._files, self._reading.saved_head
        modules = files.sentence.modules if files.sentence else ()
        answers = Answers.read(self._config, files)
        is_pipeline = any(each.kind not in ("LogitScore", "Dropout") for each in modules)
        is_reranker = self._saved.get("model_type") == "CrossEncoder"
        if self._convert == "embed":
            return self._embedding(self._embedder(is_pipeline and not is_reranker))
        if is_pipeline and is_reranker:
            return self._pipeline_scores(self._embedder(is_pipeline))
        if answers is not None:
            return self._answer_scores(answers)
        if self._convert != "classify" and (is_pipeline or saved_head in ("none", "language")):
            return self._embedding(self._embedder(is_pipeline))
        if saved_head == "language":
            return self._answer_scores(Answers(("yes", "no"), is_difference=True))
        return self._classification("token_classify" if saved_head == "token" else "classify")

    def _embedder(self, is_pipeline: bool) -> Embedder:
        files, backbone = self._files, self._backbone
        embedder, is_stated = Embedder((backbone.pooling,), backbone.width), is_pipeline
        if files.gguf is not None:
            pooling_type = GgufKeys(files.gguf).get("pooling_type")
            embedder = read_gguf_modules(files.gguf, pooling_type, embedder)
            is_stated = bool(pooling_type)
            if files.gguf.architecture() == "gemma-embedding" and not embedder.steps:
                self.notices.append(
                    f"{files.name} was converted without EmbeddingGemma's dense layers, so its "
                    "vectors are not those of the source model."
                )
        elif is_pipeline and files.sentence is not None:
            embedder = read_modules(files.sentence, backbone.width)
        if self._asked_pooling is None:
            if not is_stated:
                self.notices.append(
                    f"{files.name} does not say how to pool, so it gets {backbone.pooling.upper()}."
                    ' To choose, pass --pooler-config \'{"pooling_type": "MEAN"}\'.'
                )
            return embedder
        if len(embedder.pooling) > 1 and embedder.steps:
            raise SettingsError(f"pooler_config: {files.name} needs its own ways of pooling.")
        return replace(embedder, pooling=(self._asked_pooling,))

    def _embedding(self, embedder: Embedder) -> Head:
        def trace(hidden: Op, _: Tensors, tensors_of: TensorsOf) -> dict[PoolingTask, Op]:
            tokens, pooled = embedder.trace(hidden, tensors_of)
            return {"token_embed": tokens, "embed": pooled}

        cut = self._saved.integer("truncate_dim", 1, MAX_WIDTH, default=MAX_WIDTH)
        info = PoolingInfo(
            widths={"embed": embedder.width, "token_embed": embedder.token_width},
            use_activation=embedder.normalizes,
            dimensions=cut if cut < embedder.width else None,
            matryoshka_dimensions=self._matryoshka_dimensions(embedder.width),
            pools_prompt=embedder.pools_prompt,
        )
        return Head(info, Finish("normalize"), trace)

    def _matryoshka_dimensions(self, width: int) -> tuple[int, ...] | None:
        """Hardly any config says that its model was trained so, and so silence allows any."""
        key, is_allowed = "matryoshka_dimensions", self._config.boolean("is_matryoshka", True)
        if not (listed := self._config.get(key)):
            return None if is_allowed else ()
        if not isinstance(listed, list | tuple) or not all(map(is_whole_number, listed)):
            raise self._config.wrong(key, "a list of whole numbers")
        return tuple(int(each) for each in listed if 0 < each <= width)

    def _pipeline_scores(self, embedder: Embedder) -> Head:
        def trace(hidden: Op, _: Tensors, tensors_of: TensorsOf) -> dict[PoolingTask, Op]:
            return {"classify": embedder.trace(hidden, tensors_of)[1]}

        if embedder.normalizes:
            raise self._saved.error("it is a CrossEncoder whose last module is Normalize.")
        labels = tuple(f"LABEL_{index}" for index in range(embedder.width))
        return Head(*self._scores("classify", labels), trace)

    def _answer_scores(self, answers: Answers) -> Head:
        if (decoder := self._reading.decoder) is None:
            raise self._config.error("it scores by tokens' logits, which an encoder does not have.")

        def trace(hidden: Op, tensors: Tensors, _: TensorsOf) -> dict[PoolingTask, Op]:
            last = Pool(hidden, (self._asked_pooling or "last",))
            return {"classify": answers.logits(decoder, self._files, tensors, last)}

        return Head(*self._scores("classify", answers.labels, answers.is_difference), trace)

    def _classification(self, task: PoolingTask) -> Head:
        head = self._backbone.sequence_head if task == "classify" else self._backbone.token_head
        labels = classifier.read_labels(self._config)
        stages: list[Stage] = [
            *head.stages,
            Dense(head.output, len(labels), has_bias=head.has_bias),
        ]

        def trace(x: Op, _: Tensors, tensors_of: TensorsOf) -> dict[PoolingTask, Op]:
            if task == "classify":
                x = Pool(x, (self._asked_pooling or head.pooling,))
            for stage in stages:
                x = stage(tensors_of(None), x)
            return {task: x}

        # llama.cpp's converter keeps two rows of Qwen3-Reranker's output head.
        is_difference = self._files.gguf is not None and labels == ("yes", "no")
        shown = ("LABEL_0",) if is_difference else labels
        return Head(*self._scores(task, shown, is_difference), trace)

    def _scores(
        self, task: PoolingTask, labels: tuple[str, ...], is_difference: bool = False
    ) -> tuple[PoolingInfo, Finish]:
        config = self._config
        info = PoolingInfo(widths={task: len(labels)}, labels=labels)
        if not config.boolean("use_sep_token", config.boolean("use_pad_token", True)):
            info = msgspec.structs.replace(info, pair_format="joined")
        elif is_difference and config.get("model_type") == "qwen3":
            template = classifier.QWEN3_RERANKER_TEMPLATE
            info = msgspec.structs.replace(info, pair_format="template", score_template=template)
        activation = classifier.read_activation(config, self._saved, len(labels))
        return info, Finish(activation, is_difference)

    def _with_texts(self, info: PoolingInfo) -> PoolingInfo:
        """Adds what tells a front end how to make tokens of a text."""
        saved = self._saved
        prompts = {name: text or "" for name, text in saved.part("prompts").values.items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise saved.wrong("prompts", "an object of texts")
        if (default := saved.get("default_prompt_name")) not in (None, *prompts):
            raise saved.wrong("default_prompt_name", "the name of one of its prompts")
        changes: dict[str, Any] = {"prompts": prompts, "default_prompt_name": default}
        if (kwargs := classifier.template_kwargs(self._transformer)) is not None:
            changes |= {"pair_format": "template", "score_template": None}
            changes |= {"template_kwargs": kwargs, "texts_are_messages": True}
        num_token_types = self._backbone.num_token_types
        return msgspec.structs.replace(info, num_token_types=num_token_types, **changes)

    def _usual_length(self) -> int:
        """Newer checkpoints of sentence-transformers have it with their tokenizer."""
        context, transformer = self._backbone.context, self._transformer
        if transformer.has("max_seq_length"):
            return min(transformer.integer("max_seq_length", 1, MAX_CONTEXT), context)
        if self._files.sentence is None:
            return context
        tokenizer = read_optional_fields(self._files.folder / "tokenizer_config.json")
        stated = tokenizer.get("model_max_length")
        return int(stated) if is_whole_number(stated) and 0 < stated < context else context


def _with_pooler_config(info: PoolingInfo, pooler: PoolerConfig, name: str) -> PoolingInfo:
    widths = info.widths
    if (task := pooler.task) is None and pooler.pooling_type == "ALL":
        task = "token_embed" if "embed" in widths else "token_classify"
    if task is not None:
        if task not in widths:
            raise SettingsError(
                f"pooler_config: {name} has no task {task}, only {', '.join(widths)}."
            )
        info = msgspec.structs.replace(info, widths={task: widths[task]})
    if pooler.use_activation is not None:
        info = msgspec.structs.replace(info, use_activation=pooler.use_activation)
    if pooler.dimensions is None:
        return info
    if pooler.dimensions > (most := widths.get("embed", 0)):
        raise SettingsError(
            f"pooler_config: dimensions is {pooler.dimensions:,}, and {name} has embeddings of "
            f"{most:,}."
        )
    return msgspec.structs.replace(info, dimensions=pooler.dimensions)

"""RoBERTa, XLM-R and CamemBERT: BERT with positions that count on from the padding token's id."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.pooling.backbone import Backbone, Classifier
from ebbtide.models.pooling.families import bert
from ebbtide.models.pooling.layers import Dense
from ebbtide.models.tensors import Name


def with_offset(config: Config, plain: Backbone, padding_id: int) -> Backbone:
    """Also with RoBERTa's head."""
    if config.context < padding_id + 2:
        raise config.wrong("max_position_embeddings", f"above {padding_id + 1}, the first position")
    dense = Dense(Name("classifier.dense"), config.hidden_size, "tanh")
    return replace(
        plain,
        context=config.context - padding_id - 1,
        padding_id=padding_id,
        sequence_head=Classifier([dense], Name("classifier.out_proj")),
    )


def read(config: Config) -> Backbone:
    padding_id = config.integer("pad_token_id", 0, config.vocab_size - 1, default=1)
    return with_offset(config, bert.read(config, "roberta."), padding_id)


FAMILY = replace(bert.FAMILY, read=read)

"""DistilBERT: BERT without token types, under other names."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.pooling.backbone import Backbone, Classifier, EncoderFamily
from ebbtide.models.pooling.families import bert
from ebbtide.models.pooling.layers import Dense
from ebbtide.models.tensors import Name


def read(config: Config) -> Backbone:
    qkv = [f"attention.{part}_lin" for part in "qkv"]
    up, down = Name("ffn.lin1", "ffn_up"), Name("ffn.lin2", "ffn_down")
    mlp = replace(bert.mlp(config), up=(up,), down=down)
    blocks = bert.attention(config, qkv, "attention.out_lin"), mlp
    each = bert.layer(config, blocks, ("sa_layer_norm", "output_layer_norm"))
    dense = Dense(Name("pre_classifier", "cls"), config.hidden_size, "relu")
    return replace(
        bert.backbone(config, "distilbert.", each, num_token_types=0),
        layer_name=Name("transformer.layer", "blk"),
        sequence_head=Classifier([dense], bert.CLASSIFIER),
        other_heads=r"(vocab_\w+|pre_classifier|classifier|qa_outputs|cls)\..*",
    )


FAMILY = EncoderFamily(
    read,
    context=512,
    defaults={"hidden_act": "gelu"},
    older_keys={
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    },
    # Sinusoids are saved as the table of positions.
    harmless_keys=(
        *bert.HARMLESS_KEYS,
        *("dropout", "qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_"),
    ),
    theta=None,
)

"""OPT: learned positions and LayerNorm. The 350M model has its norms after the sums."""

from dataclasses import replace

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderNames, DecoderSpec, LayerSpec, Stage
from ebbtide.models.families import llama
from ebbtide.models.layers.embeddings import LearnedPositions, Projection
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name

NAMES = DecoderNames(
    prefixes=("model.decoder.", "decoder."),
    embedding=Name("embed_tokens"),
    layers=Name("layers"),
    passed_over=r"(model\.)?decoder\.version",
)


def read(config: Config) -> DecoderSpec:
    has_bias = config.boolean("enable_bias", True)
    has_weights = config.boolean("layer_norm_elementwise_affine", True)
    norms_before = config.boolean("do_layer_norm_before", True)

    def norm(name: str) -> NormSpec:
        return NormSpec(Name(name), 1e-5, "layer" if has_weights else "layer_without_weights")

    def norms(name: str) -> BlockNorms:
        return BlockNorms(on_input=norm(name)) if norms_before else BlockNorms(on_sum=norm(name))

    mixer = replace(llama.attention(config, has_bias=has_bias), output=Name("self_attn.out_proj"))
    width, activation = config.width("ffn_dim"), config.activation("activation_function")
    mlp = MlpSpec((Name("fc1"),), Name("fc2"), width, activation, gated=False, has_bias=has_bias)
    layer = LayerSpec(mixer, mlp, norms("self_attn_layer_norm"), norms("final_layer_norm"))

    before: list[Stage] = [LearnedPositions(Name("embed_positions"), config.context, first_row=2)]
    after: list[Stage] = []
    if not config.boolean("_remove_final_layer_norm", False) and norms_before:
        after.append(norm("final_layer_norm"))
    embedding_size = config.width("word_embed_proj_dim", config.hidden_size)
    if embedding_size != config.hidden_size:
        before.insert(0, Projection(Name("project_in"), config.hidden_size))
        after.append(Projection(Name("project_out"), embedding_size))
    spec = config.decoder(NAMES, [layer] * config.num_layers, before, after)
    return replace(spec, embedding_size=embedding_size)


FAMILY = Family(
    read,
    context=2048,
    defaults={"activation_function": "relu", "tie_word_embeddings": True},
    harmless_keys=("activation_dropout", "dropout", "init_std", "layerdrop"),
    theta=None,
)

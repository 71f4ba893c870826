"""Mixtral: Mistral with a mixture of experts in every layer."""

from ebbtide.models.config import MAX_EXPERTS, MAX_EXPERTS_IN_ALL, Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama
from ebbtide.models.layers.feed_forward import ExpertNames, MoeSpec, SigmoidRouting
from ebbtide.models.tensors import Name

ROUTER_TRAINING_KEYS = ("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")


def spellings(block: str, router: str = "gate") -> list[tuple[Name, ExpertNames]]:
    def each(matrix: str, gguf: str) -> Name:
        return Name(f"{block}.experts.{{}}.{matrix}.weight", f"{gguf}.weight")

    usual = ExpertNames(
        (each("gate_proj", "ffn_gate_exps"), each("up_proj", "ffn_up_exps")),
        each("down_proj", "ffn_down_exps"),
    )
    oldest = ExpertNames(
        (each("w1", "ffn_gate.{}"), each("w3", "ffn_up.{}")), each("w2", "ffn_down.{}")
    )
    fused = ExpertNames(
        (Name(f"{block}.experts.gate_up_proj", "ffn_gate_up_exps.weight"),),
        Name(f"{block}.experts.down_proj", "ffn_down_exps.weight"),
    )
    return [(Name(f"{block}.{router}", "ffn_gate_inp"), names) for names in (usual, oldest, fused)]


def moe(
    config: Config, num_layers: int, usual_count: int, width: int, key: str = "num_experts"
) -> MoeSpec:
    """`num_layers` is how many layers have experts."""
    # transformers takes either name, and has saved both.
    stated = "num_local_experts" if config.has("num_local_experts") else key
    count = config.integer(stated, 1, MAX_EXPERTS, usual_count)
    if config.get(key, count) != count:
        raise config.wrong(key, f"{count}, as num_local_experts is")
    if count * num_layers > MAX_EXPERTS_IN_ALL:
        raise config.error(
            f"its layers have {count * num_layers:,} experts; the limit is {MAX_EXPERTS_IN_ALL:,}."
        )
    top_k = config.integer("num_experts_per_tok", 1, count)
    names = spellings("mlp") + spellings("block_sparse_moe")
    return MoeSpec(names, count, top_k, width, config.activation(), renormalize=True)


def grouped_routing(config: Config, experts: MoeSpec, block: str) -> SigmoidRouting:
    """DeepSeek-V3's way of choosing experts, which others have taken with its keys."""
    num_groups = config.divisor("n_group", experts.num_experts, "experts", 1)
    group_size = experts.num_experts // num_groups
    if group_size == 1 < num_groups:
        raise config.wrong("n_group", "few enough to leave two experts in each group")
    return SigmoidRouting(
        choice_bias=Name(f"{block}.gate.e_score_correction_bias", "exp_probs_b.bias"),
        scale=config.factor("routed_scaling_factor"),
        epsilon=1e-20,
        num_groups=num_groups,
        top_groups=config.integer("topk_group", -(-experts.top_k // group_size), num_groups, 1),
    )


def read(config: Config) -> DecoderSpec:
    mixers = [llama.attention(config, window) for window in config.windows()]
    experts = moe(config, config.num_layers, 8, config.width("intermediate_size"))
    return llama.decoder(config, mixers, [experts] * config.num_layers)


FAMILY = Family(
    read,
    context=131_072,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    harmless_keys=ROUTER_TRAINING_KEYS,
    theta=1e6,
)

"""Works out from a model's ops what the parts of a step cost at a machine's nominal rates."""

from collections import defaultdict

from ebbtide.config.presets import Costs, Machine
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention, LatentAttention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import count_weights
from ebbtide.scheduler.budget.step_times import AttentionCost, NominalCosts

_ATTENTION_EFFICIENCY = 0.5  # beside a product with the weights, since it has a softmax too


def nominal_costs(model: Model, weight_bytes: int, machine: Machine) -> NominalCosts:
    ops = [*model.ops, *model.mtp_ops]  # a head fills its KV in every step
    num_weights, num_active = count_weights(ops)
    whole = Costs.of(machine, weight_bytes, num_weights, num_active)
    _, for_outputs = count_weights(op for op in ops if op.outputs_only)
    routed = chosen = 0
    for op in ops:
        if isinstance(op, MoE):
            one_expert = sum(matrix.num_weights for matrix in op.experts[0])
            routed += len(op.experts) * one_expert
            chosen += op.top_k * one_expert
    experts = whole.read_seconds * routed / num_weights
    output = whole.row_seconds * for_outputs / num_active
    return NominalCosts(
        weights=whole.fixed_seconds - experts,
        row=whole.row_seconds - output,
        output=output,
        attention=_attention_costs(model, machine),
        experts=experts,
        expert_share=chosen / max(routed, 1),
    )


def _attention_costs(model: Model, machine: Machine) -> tuple[AttentionCost, ...]:
    num_bytes, products = defaultdict[int | None, int](int), defaultdict[int | None, int](int)
    for spec in model.kv_specs:
        num_bytes[spec.sliding_window] += spec.num_layers * spec.token_bytes
    for op in model.ops:
        if isinstance(op, Attention | LatentAttention) and not op.outputs_only:
            products[op.cache.sliding_window] += op.products_per_position
    flops = _ATTENTION_EFFICIENCY * machine.flops
    return tuple(
        AttentionCost(window, size / machine.bandwidth, 2 * products[window] / flops)
        for window, size in num_bytes.items()
    )

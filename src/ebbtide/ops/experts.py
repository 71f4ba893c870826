"""The op of a mixture of experts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ebbtide.ops.trace import Op, PreNorm
from ebbtide.ops.weights import Linear, Parameter


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's SwiGLU: g * sigmoid(gain * g) * (u + 1).

    g is the gate, or `limit` if that is less. u is the up, kept within plus and minus `limit`.
    """

    limit: float
    gain: float


@dataclass(frozen=True, eq=False, repr=False)
class MoE(Op):
    """Each row takes the `top_k` experts that the router scores highest, ties to the lower index.

    An expert's weight is the softmax or the sigmoid of its score. The result is

        scale * (routed_scale * sum(weight * expert(x)) + shared(x))

    summed in a fixed order. With `latent`, the experts take its first product of x, and their sum
    goes through its second. The router and the shared expert still take x.
    """

    name = "experts"
    x: Op
    router: Linear
    experts: tuple[tuple[Linear, Linear], ...]  # up (gated or not) and down; all alike
    top_k: int
    renormalize: bool  # whether the chosen experts' weights are divided by their sum
    residual: Op | None = None
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # These four are for sigmoids. The experts form `num_groups` equal runs, and a row chooses
    # within the `top_groups` whose two best have the highest sum.
    choice_bias: Parameter | None = None  # [experts] added for the choice, but not to the weights
    num_groups: int = 1
    top_groups: int = 1
    epsilon: float = 0.0  # added to the sum that renormalises
    routed_scale: float = 1.0
    shared: tuple[Linear, Linear] | None = None  # up and down of an MLP that every row takes
    # If so, the router has one more output, its last, whose sigmoid multiplies shared(x).
    has_shared_gate: bool = False
    latent: tuple[Linear, Linear] | None = None  # whole, and with the shard axis "sums"
    scale: float = 1.0
    clamp: Clamp | None = None  # takes the place of the routed experts' gated activation
    router_input: PreNorm | None = None  # what the router takes in place of x
    score_scale: float = 1.0  # multiplies all the router's outputs
    expert_scales: Parameter | None = None  # [experts] multiply the weights, after renormalising

    @property
    def products(self) -> Iterable[Linear]:
        routed = self.experts[0] * self.top_k
        return (self.router, *routed, *(self.shared or ()), *(self.latent or ()))

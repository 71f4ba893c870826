from ebbtide.backends.cuda.kernels.experts import route, sum_experts
from ebbtide.ops.experts import MoE
from tests.backends.cuda.variants import BF16, FP16, FP32, zeros


def routing_of(num_rows, num_experts, top_k, extra=None, **options):
    op = MoE(None, None, (None,) * num_experts, top_k, True, **options)
    return route(zeros(FP32, num_rows, num_experts + 16), op, extra, extra)


def compile_routing_and_sums():
    routing = routing_of(2, 512, 10)
    gated = {"shared": zeros(BF16, 2, 2048), "gates": zeros(FP32, 2, 528), "gate_column": 512}
    sum_experts(zeros(BF16, 2, 2048), (zeros(BF16, 2, 20, 2048), routing), adds=True, **gated)
    routing = routing_of(
        2, 256, 22, zeros(FP32, 256), scoring="sigmoid", num_groups=8, top_groups=4
    )
    sum_experts(zeros(FP16, 2, 1024), (zeros(FP16, 1, 44, 1024), routing))

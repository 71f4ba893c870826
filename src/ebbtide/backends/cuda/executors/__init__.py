"""How each type of op runs on a GPU. A module's `EXECUTORS` lists the types that it takes."""

from collections.abc import Mapping, Sequence

from ebbtide.backends.cuda.executors import (
    attention,
    experts,
    images,
    latent,
    layer_inputs,
    mtp,
    products,
    recurrent,
    rows,
)
from ebbtide.backends.cuda.step.forward import Executor, Launch
from ebbtide.backends.cuda.step.passes import with_frees
from ebbtide.ops.trace import Op
from ebbtide.types.errors import ModelLoadError

_EXECUTORS = {
    **attention.EXECUTORS,
    **experts.EXECUTORS,
    **images.EXECUTORS,
    **latent.EXECUTORS,
    **layer_inputs.EXECUTORS,
    **mtp.EXECUTORS,
    **recurrent.EXECUTORS,
    **products.EXECUTORS,
    **rows.EXECUTORS,
}


def launch_order(
    ops: Sequence[Op], others: Mapping[type[Op], Executor] | None = None
) -> list[Launch]:
    """All but the head, which the runner multiplies a slice at a time and outside any graph.

    `others` take the place of the usual executors.
    """
    executors = {**_EXECUTORS, **(others or {})}
    launches = []
    for op, frees in list(with_frees(ops))[:-1]:
        if type(op) not in executors:
            raise ModelLoadError(
                f"the CUDA backend cannot run the model's {op.name} op. Use --device cpu."
            )
        executor = executors[type(op)]
        executor.check(op)
        launches.append(Launch(op, executor, frees))
    return launches

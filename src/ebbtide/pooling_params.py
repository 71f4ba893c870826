"""What is made of a pooling model's result: vLLM's fields and defaults."""

from typing import Self, get_args

import msgspec

from ebbtide.types.checks import checked_flag, checked_integer, refusal
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.pooling import PoolingInfo, PoolingTask

__all__ = ["PoolingParams"]


class PoolingParams(msgspec.Struct, omit_defaults=True):
    """Raises `InvalidRequestError`, a `ValueError`, for a wrong field. None is the model's own."""

    # Whether an embedding is normalised, or a classifier's logits become probabilities.
    use_activation: bool | None = None
    dimensions: int | None = None  # an embedding is cut to these before it is normalised
    task: PoolingTask | None = None

    def __post_init__(self) -> None:
        if self.use_activation is not None:
            self.use_activation = checked_flag("use_activation", self.use_activation)
        if self.dimensions is not None:
            self.dimensions = checked_integer("dimensions", self.dimensions, 1)
        if self.task is not None and self.task not in get_args(PoolingTask):
            raise refusal("task", f"one of {', '.join(get_args(PoolingTask))}", self.task)

    def clone(self) -> Self:
        """An independent copy, checked again: fields may have been assigned since construction."""
        return type(self)(*msgspec.structs.astuple(self))

    def resolved(self, model: PoolingInfo) -> "PoolingParams":
        """A copy that is checked against the model, with its defaults in place of every None.

        `dimensions` is then the width of the result's rows, whatever the task.
        """
        own = self.clone()
        task = own.task or model.tasks[0]
        if task not in model.widths:
            raise refusal("task", f"{' or '.join(model.tasks)} for this model", task)
        use_activation = model.use_activation if own.use_activation is None else own.use_activation
        return PoolingParams(use_activation, _width(task, own.dimensions, model), task)


def _width(task: PoolingTask, dimensions: int | None, model: PoolingInfo) -> int:
    whole = model.widths[task]
    if task in ("classify", "token_classify"):
        if dimensions is not None:
            message = f"dimensions is for embeddings, and the task is {task}. Leave it out."
            raise InvalidRequestError(message, "dimensions")
        return whole
    if dimensions is None:
        return min(model.dimensions or whole, whole)
    if dimensions > whole:
        raise refusal(
            "dimensions", f"at most {whole:,}, which is all that the model has", dimensions
        )
    allowed = model.matryoshka_dimensions
    if allowed is not None and dimensions not in (*allowed, whole):
        listed = ", ".join(map(str, sorted({*allowed, whole})))
        raise refusal(
            "dimensions", f"one of those that the model is trained for ({listed})", dimensions
        )
    return dimensions

"""What each model can be asked for, and which model a request for a task means."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar

from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.pooling import PoolingInfo, PoolingTask

# "pooling" is whichever pooling task is a model's own.
Task: TypeAlias = Literal["generate", "score", "pooling"] | PoolingTask

_VERBS: dict[Task, str] = {
    "generate": "generate text",
    "score": "score or rerank",
    "pooling": "embed or classify",
    "embed": "embed",
    "classify": "classify",
    "token_embed": "embed each token",
    "token_classify": "classify each token",
}


class HasTasks(Protocol):
    name: str
    tasks: tuple[Task, ...]


Model = TypeVar("Model", bound=HasTasks)


def tasks_of(pooling: PoolingInfo | None) -> tuple[Task, ...]:
    """The first is what the model was made for. An embedder scores by the cosine."""
    if pooling is None:
        return ("generate",)
    if pooling.is_cross_encoder and pooling.tasks[0] == "classify":
        return ("score", *pooling.tasks)
    return (*pooling.tasks, "score") if "embed" in pooling.tasks else pooling.tasks


def check_task(model: HasTasks, task: Task, others: Sequence[HasTasks] = ()) -> None:
    """`others` are all the models of a server."""
    if _has(model, task):
        return
    message = f"{model.name!r} cannot {_VERBS[task]}: its tasks are {', '.join(model.tasks)}."
    if able := [each for each in others if _has(each, task)]:
        raise InvalidRequestError(f"{message} Set model to {_either(able)}.", "model")
    raise InvalidRequestError(f"{message} No model that can is loaded.", "model")


def only_model_for(task: Task, models: Sequence[Model]) -> Model:
    """For a request that names none. One that was made for the task goes before the others."""
    able = [each for each in models if _has(each, task)]
    if not able:
        served = "; ".join(f"{each.name!r} ({', '.join(each.tasks)})" for each in models)
        raise InvalidRequestError(
            f"no model that can {_VERBS[task]} is loaded. This server has {served}.", "model"
        )
    chosen = [each for each in able if each.tasks[0] == task] or able
    if len(chosen) > 1:
        raise InvalidRequestError(f"model is required. Set it to {_either(able)}.", "model")
    return chosen[0]


def _has(model: HasTasks, task: Task) -> bool:
    return "generate" not in model.tasks if task == "pooling" else task in model.tasks


def _either(models: Sequence[HasTasks]) -> str:
    return " or ".join(repr(each.name) for each in models)

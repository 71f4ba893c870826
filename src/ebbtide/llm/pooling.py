"""Turns the arguments of `LLM`'s pooling calls into requests, and their rows into outputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from ebbtide.llm.arguments import one_each, read_tokenization
from ebbtide.outputs import PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from ebbtide.pooling_params import PoolingParams
from ebbtide.serving.models import ServedModel
from ebbtide.serving.pooling.options import PoolingOptions
from ebbtide.serving.pooling.results import PoolingState, scores_of
from ebbtide.serving.tasks import check_task
from ebbtide.types.arrays import Float32Array
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.pooling import PoolingTask

Output = TypeVar("Output", bound=PoolingRequestOutput[Any])


def options_of(
    params: object,
    task: PoolingTask | None,
    tokenization: Mapping[str, Any] | None,
    prompt_name: str | None,
    priority: int = 0,
) -> PoolingOptions:
    """`task` is the method's, if it has one."""
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise refusal("pooling_params", "a PoolingParams", params)
    if task is not None and params.task not in (None, task):
        raise refusal("pooling_params.task", f"{task} in this call", params.task)
    keywords = dict(tokenization or {})
    side = keywords.pop("truncation_side", None)
    add_special_tokens, keep = read_tokenization(keywords)
    return PoolingOptions(
        params=msgspec.structs.replace(params, task=task or params.task).clone(),
        truncate_prompt_tokens=keep,
        truncation_side=side,
        add_special_tokens=add_special_tokens,
        prompt_name=prompt_name,
        priority=priority,
    )


def states_of(
    model: ServedModel,
    prompts: Sequence[object],
    params: object,
    options_for: Callable[[object], PoolingOptions],
    new_id: Callable[[], int],
) -> list[PoolingState]:
    """A request for each run of prompts that have equal `params`."""
    states, start = [], 0
    for given, run in itertools.groupby(one_each("pooling_params", params, len(prompts))):
        options, end = options_for(given), start + len(list(run))
        check_task(model, options.params.task or "pooling")
        states.append(
            model.pooling.process(prompts[start:end], options, new_id(), "prompts", start)
        )
        states[-1].request.group = states[0].request_id
        start = end
    return states


def as_list_of_texts(given: Any) -> list[Any]:
    is_one = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def refuse_adapter(lora_request: object) -> None:
    if lora_request:
        raise InvalidRequestError("a LoRA adapter can only generate text.", "lora_request")


def outputs_of(
    states: Sequence[PoolingState], kind: type[Output], wrap: Callable[[Float32Array], Any]
) -> list[Output]:
    """One for each input. `wrap` makes its `outputs` of its row, or its rows."""
    outputs = []
    for state in states:
        rows, start = state.all_rows(), 0
        for index, token_ids in enumerate(_token_ids_of(state)):
            data = rows[start : start + len(token_ids)] if state.is_per_token else rows[index]
            outputs.append(kind(f"{state.request_id}-{index}", wrap(data), token_ids))
            start += len(token_ids)
    return outputs


def scoring_outputs_of(states: Sequence[PoolingState]) -> list[ScoringRequestOutput]:
    """For an embedder, `prompt_token_ids` are the query's and then the document's."""
    documents = states[-1]
    queries = list(_token_ids_of(states[0])) if len(states) > 1 else [[]]
    rows = zip(scores_of(states).tolist(), itertools.cycle(queries), _token_ids_of(documents))
    return [
        ScoringRequestOutput(f"{documents.request_id}-{index}", ScoringOutput(score), query + ids)
        for index, (score, query, ids) in enumerate(rows)
    ]


def _token_ids_of(state: PoolingState) -> Iterator[list[int]]:
    token_ids = state.request.token_ids.data
    for start, end in itertools.pairwise([0, *state.lengths.cumsum().tolist()]):
        yield token_ids[start:end].tolist()

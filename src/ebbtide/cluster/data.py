"""`answer_requests`: a stage for one's own Ray Data pipeline, which answers as `run-batch` does."""

import os
from datetime import datetime
from typing import Any

import msgspec
import pyarrow
import ray.data

from ebbtide.batch.lines import Answer, BatchRequest, checked_request
from ebbtide.batch.settings import checked_inflight, settings_from_keywords
from ebbtide.cluster.jobs.engine_pool import EngineWorker, PoolPlan
from ebbtide.cluster.shares import Resources, Share, cluster_nodes
from ebbtide.types.errors import InvalidRequestError

__all__ = ["answer_requests"]

_REQUIRED_COLUMNS = ("custom_id", "url", "body")
_NEXT_TO_NO_CPU = 1e-6  # a node that had none would not count


def answer_requests(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    *,
    max_inflight: int | None = None,
    **keywords: Any,
) -> ray.data.Dataset:
    """Answers rows that have a `custom_id`, a `url` and a `body`, as JSON text or as an object.

    `body` gives way to three columns of text: `output` is the line that `ebbtide run-batch` would
    write, `generated_text` is its first choice, and `error` is null unless the request failed.
    The keywords are that command's flags; `data_parallel_size` is the number of engines.
    """
    settings = settings_from_keywords({"model": model, **keywords})
    nodes = [_without_one_cpu(node) for node in cluster_nodes()]
    share = Share.of(settings.cluster, settings.models[0], nodes)
    plan = PoolPlan(settings, share, checked_inflight(max_inflight), datetime.now())
    # An actor takes whole blocks, so one large block would leave the other engines idle.
    blocks = dataset.repartition(target_num_rows_per_block=plan.batch_rows)
    return plan.apply(blocks, AnswerRequests, plan.batch_rows)


def _without_one_cpu(node: Resources) -> Resources:
    """The pipeline's other stages need a CPU to run on, or the engines would wait for ever."""
    return {**node, "CPU": max(node["CPU"] - 1, _NEXT_TO_NO_CPU)} if node.get("CPU") else node


class AnswerRequests(EngineWorker):
    async def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        if missing := [name for name in _REQUIRED_COLUMNS if name not in batch.column_names]:
            raise InvalidRequestError(
                f"answer_requests needs the column {missing[0]}; the dataset has "
                f"{', '.join(batch.column_names)}."
            )
        read = [name for name in (*_REQUIRED_COLUMNS, "method") if name in batch.column_names]
        answers, _ = await self.answer([_request(row) for row in batch.select(read).to_pylist()])
        added = {
            "output": [answer.line.decode() for answer in answers],
            "generated_text": [_generated_text(answer) for answer in answers],
            "error": [answer.failure for answer in answers],
        }
        table = batch.drop_columns(
            [name for name in batch.column_names if name in ("body", *added)]
        )
        for name, values in added.items():
            table = table.append_column(name, pyarrow.array(values, pyarrow.large_string()))
        return table


def _request(row: dict[str, Any]) -> BatchRequest:
    body = row["body"]
    if isinstance(body, str):
        body = body.encode()
    elif not isinstance(body, bytes):
        body = msgspec.json.encode(_without_nulls(body), enc_hook=_from_numpy)
    return checked_request(row["custom_id"], row.get("method"), row["url"], body)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _from_numpy(value: Any) -> Any:
    return value.tolist()


def _generated_text(answer: Answer) -> str | None:
    choices = msgspec.json.decode(answer.line)["response"]["body"].get("choices")
    if not choices:  # an error, or a route that has none
        return None
    choice = choices[0]
    text: str | None = choice["message"]["content"] if "message" in choice else choice["text"]
    return text

"""Makes the `RequestOutput`s of the Python API."""

import dataclasses
import operator
from functools import cached_property

from ebbtide.chat.events import joined
from ebbtide.logprobs import Logprob, PositionLogprobs
from ebbtide.lora.request import LoRARequest
from ebbtide.outputs import ChatOutput, CompletionOutput, RequestMetrics, RequestOutput
from ebbtide.sampling_params import RequestOutputKind
from ebbtide.serving.output_processor import ChoiceDelta, RequestState, ScoreTable

# Metrics are copied for every chunk of a stream, and `copy.copy` takes ten times as long.
_values_of_metrics = operator.attrgetter(
    *(field.name for field in dataclasses.fields(RequestMetrics))
)


class OutputCollector:
    """The outputs of one request. `name` is the `request_id` that they show."""

    def __init__(
        self, name: str, state: RequestState, lora_request: LoRARequest | None = None
    ) -> None:
        self.name = name
        self.state = state
        self._lora_request = lora_request
        self._params = state.request.params
        self._has_begun = False
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    def take(self) -> RequestOutput | None:
        """All that has come since the last call, as `output_kind` asks. None if nothing is due."""
        state, kind = self.state, self._params.output_kind
        if not state.updated_choices:
            return None
        if kind is RequestOutputKind.FINAL_ONLY and not state.finished:
            return None
        deltas = [state.take(index) for index in sorted(state.updated_choices)]
        outputs = list(map(self._output_of, deltas))
        prompt_logprobs = self._prompt_logprobs
        if not self._has_begun and state.has_started and state.prompt_scores is not None:
            prompt_logprobs = [None, *self._positions(state.prompt_scores)]
        self._has_begun = True
        if kind is not RequestOutputKind.CUMULATIVE and state.is_parsed:
            outputs = list(map(_as_chat, outputs, deltas))
        elif kind is RequestOutputKind.CUMULATIVE:
            for output in outputs:
                _extend(self._wholes[output.index], output)
            outputs = list(map(_snapshot, self._wholes))
            self._prompt_logprobs = prompt_logprobs
        return RequestOutput(
            self.name,
            state.prompt_text,
            self._prompt_token_ids,
            prompt_logprobs,
            outputs,
            state.finished,
            RequestMetrics(*_values_of_metrics(state.metrics)),
            state.num_cached_tokens,
            self._lora_request,
        )

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        """Made late: a list takes ten times the array's memory, and queues can be long."""
        token_ids: list[int] = self.state.request.prompt_token_ids.tolist()
        return token_ids

    @cached_property
    def _wholes(self) -> list[CompletionOutput]:
        """Unless they are CUMULATIVE, only their logprob sums and their reasons are kept up."""
        is_scored = self._params.logprobs is not None
        return [
            CompletionOutput(index, "", [], 0.0 if is_scored else None, [] if is_scored else None)
            for index in range(self._params.n)
        ]

    def _output_of(self, delta: ChoiceDelta) -> CompletionOutput:
        whole = self._wholes[delta.index]
        logprobs = None
        if delta.scores is not None and whole.cumulative_logprob is not None:
            logprobs = self._positions(delta.scores)
            # One at a time, so that the sum does not depend on how the stream was cut.
            for _, logprob, *_ in delta.scores:
                whole.cumulative_logprob += logprob
        if (end := delta.end) is not None:
            whole.finish_reason, whole.stop_reason = end.reason, end.stop_reason
            if end.cumulative_logprob is not None:
                whole.cumulative_logprob = end.cumulative_logprob
        return CompletionOutput(
            delta.index,
            delta.text,
            list(delta.token_ids.words()),
            whole.cumulative_logprob,
            logprobs,
            whole.finish_reason,
            whole.stop_reason,
        )

    def _positions(self, scores: ScoreTable) -> list[PositionLogprobs]:
        positions = []
        for token_id, logprob, rank, top_ids, top_logprobs in scores:
            position = {token_id: self._logprob(token_id, logprob, rank)}
            for place, other_id in enumerate(top_ids):
                if other_id != token_id:
                    position[other_id] = self._logprob(other_id, top_logprobs[place], place + 1)
            positions.append(position)
        return positions

    def _logprob(self, token_id: int, logprob: float, rank: int) -> Logprob:
        if not self._params.detokenize:
            return Logprob(logprob, rank)
        pieces = self.state.pieces
        return Logprob(logprob, rank, pieces.text_of(token_id), pieces.with_special[token_id])


def _as_chat(output: CompletionOutput, delta: ChoiceDelta) -> CompletionOutput:
    reasoning, content, calls = joined(delta.events)
    return ChatOutput(
        **vars(output), content=content, reasoning=reasoning or None, tool_calls=calls
    )


def _extend(whole: CompletionOutput, delta: CompletionOutput) -> None:
    whole.text += delta.text
    whole.token_ids += delta.token_ids
    if whole.logprobs is not None and delta.logprobs:
        whole.logprobs += delta.logprobs


def _snapshot(whole: CompletionOutput) -> CompletionOutput:
    """An output that later tokens leave unchanged."""
    if whole.finished():
        return whole
    logprobs = None if whole.logprobs is None else whole.logprobs.copy()
    return CompletionOutput(
        whole.index, whole.text, whole.token_ids.copy(), whole.cumulative_logprob, logprobs
    )

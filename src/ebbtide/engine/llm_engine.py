"""`LLMEngine`: a model in this process, for a script that adds requests and steps by itself."""

import queue
from collections.abc import Iterable, Mapping
from typing import Any, Self

from ebbtide.config.engine import EngineSettings
from ebbtide.engine.arg_utils import EngineArgs
from ebbtide.inputs import PromptType
from ebbtide.io.logs import configure_logging
from ebbtide.llm.calls import Inbox, next_in
from ebbtide.llm.offline import LLM
from ebbtide.lora.request import LoRARequest
from ebbtide.outputs import RequestOutput
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError

__all__ = ["LLMEngine"]


class LLMEngine(LLM):
    """Make one with `from_engine_args`, and use it from one thread.

    The model runs on a thread of its own, so `step` only collects what it has made.
    """

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, usage_context: object = None) -> Self:
        """`usage_context` is for vLLM's usage reports: unused."""
        configure_logging()
        return cls.from_settings(engine_args.to_settings())

    def _load(self, settings: EngineSettings) -> None:
        super()._load(settings)
        self._inbox: Inbox = queue.SimpleQueue()
        self._names: dict[str, str] = {}  # the caller's id of each open request, by the engine's
        self._numbers: dict[str, int] = {}  # the other way round

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> str:
        """Its outputs are as `params.output_kind` says."""
        if not isinstance(params, SamplingParams):
            raise refusal("params", "a SamplingParams (to embed, use LLM.embed)", params)
        if request_id in self._numbers:
            raise InvalidRequestError(f"request {request_id!r} is still open.", "request_id")
        [request] = self._prepare(
            [prompt], params, lora_request, priority, tokenization_kwargs, kind=params.output_kind
        )
        self._calls.submit(request, self._inbox)
        self._names[request.name] = request_id
        self._numbers[request_id] = request.state.request_id
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no further output. Unknown ids are ignored."""
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            if (number := self._numbers.pop(name, None)) is not None:
                del self._names[str(number)]
                self._calls.abort([number])

    def step(self) -> list[RequestOutput]:
        """Waits for an open request to have news, and returns all the outputs that are ready."""
        outputs: list[RequestOutput] = []
        while self._names and not (outputs and self._inbox.empty()):
            output = next_in(self._inbox)
            assert isinstance(output, RequestOutput)
            if (name := self._names.get(output.request_id)) is None:
                continue  # it was aborted meanwhile
            if output.finished:
                del self._names[output.request_id], self._numbers[name]
            output.request_id = name
            outputs.append(output)
        return outputs

    def get_num_unfinished_requests(self) -> int:
        return len(self._names)

    def has_unfinished_requests(self) -> bool:
        return bool(self._names)

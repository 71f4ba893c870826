"""The methods of `LLM` that embed, classify and score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ebbtide.inputs import PromptType
from ebbtide.llm import pooling
from ebbtide.llm.arguments import as_list_of_prompts
from ebbtide.llm.calls import Calls
from ebbtide.llm.progress import Progress, progress_bar
from ebbtide.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from ebbtide.pooling_params import PoolingParams
from ebbtide.serving.models import ServedModel
from ebbtide.serving.pooling.options import PairOptions
from ebbtide.serving.pooling.results import PoolingState
from ebbtide.serving.tasks import check_task
from ebbtide.types.pooling import PoolingTask


class PoolingMethods(ABC):
    _model: ServedModel
    _calls: Calls
    _new_request_id: Callable[[], int]

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns a vector for each prompt. `prompt_name` picks one of the checkpoint's prompts.

        Pooled inputs share no cached prefix, so `cache_salt` is accepted and not needed.
        """
        states = self._pool(
            prompts,
            pooling_params,
            "embed",
            tokenization_kwargs,
            prompt_name,
            lora_request,
            use_tqdm,
        )
        return pooling.outputs_of(
            states, EmbeddingRequestOutput, lambda row: EmbeddingOutput(row.tolist())
        )

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> list[ClassificationRequestOutput]:
        """Returns the probability of each class, for each prompt."""
        states = self._pool(
            prompts,
            pooling_params,
            "classify",
            tokenization_kwargs,
            prompt_name,
            lora_request,
            use_tqdm,
        )
        return pooling.outputs_of(
            states, ClassificationRequestOutput, lambda row: ClassificationOutput(row.tolist())
        )

    def encode(
        self,
        prompts: PromptType | Iterable[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: Progress = True,
        pooling_task: PoolingTask | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Returns an array for each prompt, by any of the model's tasks, and by default its own."""
        states = self._pool(
            prompts,
            pooling_params,
            pooling_task,
            tokenization_kwargs,
            prompt_name,
            lora_request,
            use_tqdm,
        )
        return pooling.outputs_of(states, PoolingRequestOutput, PoolingOutput)

    def score(
        self,
        data_1: str | Iterable[str],
        data_2: str | Iterable[str],
        /,
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        chat_template: str | None = None,
        instruction: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document of `data_2` against the one query of `data_1`, or against its own.

        A reranker reads the two together. An embedder gives the cosine of their vectors.
        """
        pooling.refuse_adapter(lora_request)
        self._follow_files()
        check_task(self._model, "score")
        states = self._model.pooling.process_pairs(
            pooling.as_list_of_texts(data_1),
            pooling.as_list_of_texts(data_2),
            pooling.options_of(pooling_params, None, tokenization_kwargs, prompt_name),
            PairOptions(instruction=instruction, chat_template=chat_template),
            self._new_request_id,
            ("data_1", "data_2"),
        )
        self._compute(states, use_tqdm)
        return pooling.scoring_outputs_of(states)

    @abstractmethod
    def _follow_files(self) -> None: ...

    def _pool(
        self,
        prompts: object,
        params: object,
        task: PoolingTask | None,
        tokenization: Mapping[str, Any] | None,
        prompt_name: str | None,
        lora_request: object,
        use_tqdm: Progress,
    ) -> list[PoolingState]:
        """Checks all the prompts, and then returns once they have their rows."""
        pooling.refuse_adapter(lora_request)
        self._follow_files()
        states = pooling.states_of(
            self._model,
            as_list_of_prompts(prompts),
            params,
            lambda each: pooling.options_of(each, task, tokenization, prompt_name),
            self._new_request_id,
        )
        self._compute(states, use_tqdm)
        return states

    def _compute(self, states: Sequence[PoolingState], use_tqdm: Progress) -> None:
        if not use_tqdm:
            return self._calls.pool(states, lambda _: None)
        with progress_bar(sum(state.num_inputs for state in states), use_tqdm) as bar:
            return self._calls.pool(states, bar.update)

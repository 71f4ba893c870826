"""Writes what a generation produces as completion or chat replies, whole or in chunks."""

import time
from collections.abc import Sequence

import msgspec
from msgspec import UNSET, UnsetType

from ebbtide.config.server import ServerSettings
from ebbtide.server import replies
from ebbtide.server.chat_messages import MessageMaker, ReadingMessageMaker
from ebbtide.server.errors import HttpError
from ebbtide.server.exchange import event
from ebbtide.server.generation import Generation, Job
from ebbtide.server.logprobs import LogprobWriter, text_offsets
from ebbtide.server.requests import ChatRequest, CompletionRequest, StreamOptions
from ebbtide.text.messages import normalize_messages
from ebbtide.text.reply_reader import ReplyForm
from ebbtide.types.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from ebbtide.types.requests import GRAMMAR_FAILURE

PromptScores = list[PositionLogprobs | None]


def _failure(cause: str) -> HttpError:
    if cause.startswith(GRAMMAR_FAILURE):  # clients would retry a 503, and fail in the same way
        return HttpError(400, f"{cause}.", param="structured_outputs")
    return HttpError(503, f"the engine could not finish: {cause}")


class Writer:
    """What the two protocols share. Used by one thread at a time."""

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        generation: Generation,
        settings: ServerSettings,
    ) -> None:
        self._jobs = generation.jobs
        params = self._jobs[0].request.params
        self._choices_per_prompt = params.n
        self._envelope = (generation.name, int(time.time()), generation.model.name)
        self._pieces = generation.model.builder.pieces
        as_token_ids = request.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(
            self._pieces,
            settings.return_tokens_as_token_ids if as_token_ids is None else as_token_ids,
            params.skip_special_tokens,
        )
        self._returns_ids = bool(request.return_token_ids)
        self._is_text_only = params.n == 1 and params.logprobs is None and not self._returns_ids
        self._listed_for_prompt = None if request.stream else request.prompt_logprobs

        options = request.stream_options or StreamOptions()
        forced = settings.enable_force_include_usage
        self._ends_with_usage = forced or bool(options.include_usage)
        self._repeats_usage = forced or bool(
            options.include_usage and options.continuous_usage_stats
        )
        self._prompt_tokens = sum(len(job.request.prompt_token_ids) for job in self._jobs)
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._begun_jobs: set[int] = set()
        self._prompt_scores: dict[int, PromptScores] = {}  # by job

    def whole(self) -> bytes:
        return msgspec.json.encode(self.reply())

    def reply(self) -> replies.WholeReply:
        """For a generation that is over."""
        outputs = []
        for job in self._jobs:
            output = self.take(job)
            assert output is not None
            outputs.append(output)
        return self._whole(outputs)

    def chunks(self, job: Job) -> bytes:
        """An event for each choice that has news, with all that has come since its last."""
        renderer = job.renderer
        if renderer.finished or not (self._is_text_only and job.index in self._begun_jobs):
            return self.events(job, self.take(job))
        # Nearly every chunk is of this kind, and it needs no `RequestOutput`.
        text, num_tokens = renderer.take_text()
        if not num_tokens:
            return b""
        self._completion_tokens += num_tokens
        return event(self._text_chunk(job, text))

    def events(self, job: Job, output: RequestOutput | None) -> bytes:
        """The half of `chunks` that is safe in a thread while tokens arrive."""
        if output is None:
            return b""
        return b"".join([event(self._chunk(job, output, part)) for part in output.outputs])

    def last_chunk(self) -> bytes:
        return event(self._usage_chunk()) if self._ends_with_usage else b""

    def has_begun(self, job: Job) -> bool:
        return job.index in self._begun_jobs

    def prepare_prompt_scores(self, job: Job) -> None:
        """The slow part of a job's first chunk, which is safe in a thread while tokens arrive."""
        if scores := job.renderer.take_prompt_logprobs():
            self._prompt_scores[job.index] = scores

    def take(self, job: Job) -> RequestOutput | None:
        output = job.renderer.take()
        if output is None:
            return None
        if job.index not in self._begun_jobs:
            self._begun_jobs.add(job.index)
            self._cached_tokens += output.num_cached_tokens
            if output.prompt_logprobs:
                self._prompt_scores[job.index] = output.prompt_logprobs
        for part in output.outputs:
            if part.finish_reason == "error":
                raise _failure(str(part.stop_reason))
            self._completion_tokens += len(part.token_ids)
        return output

    def _usage(self) -> replies.Usage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        details = replies.PromptTokensDetails(self._cached_tokens)
        return replies.Usage(prompt, completion, prompt + completion, details)

    def _usage_so_far(self) -> replies.Usage | UnsetType:
        return self._usage() if self._repeats_usage else UNSET

    def _prompt_logprobs(self, job: Job) -> replies.PromptLogprobs | UnsetType:
        if self._listed_for_prompt is None:
            return UNSET
        scores = self._prompt_scores.get(job.index, [])
        return self._logprobs.for_prompt(scores, self._listed_for_prompt)

    def _whole(self, outputs: Sequence[RequestOutput]) -> replies.WholeReply:
        raise NotImplementedError

    def _chunk(self, job: Job, output: RequestOutput, part: CompletionOutput) -> msgspec.Struct:
        raise NotImplementedError

    def _text_chunk(self, job: Job, text: str) -> msgspec.Struct:
        raise NotImplementedError

    def _usage_chunk(self) -> msgspec.Struct:
        raise NotImplementedError


class CompletionWriter(Writer):
    def __init__(
        self, request: CompletionRequest, generation: Generation, settings: ServerSettings
    ) -> None:
        super().__init__(request, generation, settings)
        self._echoes = bool(request.echo)
        self._listed = request.logprobs
        self._text_ends: dict[int, int] = {}  # in characters, for each choice that has begun

    def _whole(self, outputs: Sequence[RequestOutput]) -> replies.Completion:
        choices = []
        for job, output in zip(self._jobs, outputs, strict=True):
            prompt_logprobs = self._prompt_logprobs(job)
            for part in output.outputs:
                choices.append(self._choice(job, output, part))
                choices[-1].prompt_logprobs = prompt_logprobs
        return replies.Completion(*self._envelope, choices, self._usage())

    def _chunk(self, job: Job, output: RequestOutput, part: CompletionOutput) -> replies.Completion:
        choice = self._choice(job, output, part)
        return replies.Completion(*self._envelope, [choice], self._usage_so_far())

    def _text_chunk(self, job: Job, text: str) -> replies.Completion:
        choice = replies.CompletionChoice(job.index, text, None, None, None)
        return replies.Completion(*self._envelope, [choice], self._usage_so_far())

    def _usage_chunk(self) -> replies.Completion:
        return replies.Completion(*self._envelope, [], self._usage())

    def _choice(
        self, job: Job, output: RequestOutput, part: CompletionOutput
    ) -> replies.CompletionChoice:
        index = job.index * self._choices_per_prompt + part.index
        choice = replies.CompletionChoice(
            index, part.text, None, part.finish_reason, part.stop_reason
        )
        echoed_ids: list[int] = []
        if index not in self._text_ends:
            echo = self._prompt_text(output) if self._echoes else ""
            echoed_ids = output.prompt_token_ids if self._echoes else []
            choice.text = echo + part.text
            self._text_ends[index] = len(echo)
            if self._returns_ids:
                choice.prompt_token_ids = output.prompt_token_ids
        if self._returns_ids:
            choice.token_ids = part.token_ids
        if self._listed is not None:
            added = (self._logprobs.output_bytes[token_id] for token_id in part.token_ids)
            offsets, self._text_ends[index] = text_offsets(added, self._text_ends[index])
            scores: PromptScores = list(part.logprobs or ())
            if echoed_ids:
                offsets = self._prompt_offsets(output) + offsets
                # A request that was aborted in its prefill has no scores for its prompt.
                scores = (self._prompt_scores.get(job.index) or [None] * len(echoed_ids)) + scores
            token_ids = echoed_ids + part.token_ids
            choice.logprobs = self._logprobs.for_completion(
                token_ids, scores, self._listed, offsets
            )
        return choice

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None:
            return output.prompt
        return b"".join(map(self._pieces.bytes_of, output.prompt_token_ids)).decode(
            errors="replace"
        )

    def _prompt_offsets(self, output: RequestOutput) -> list[int]:
        offsets, end = text_offsets(map(self._pieces.bytes_of, output.prompt_token_ids), 0)
        # What the tokenizer put in front, such as a start token or a space, is not in the echo.
        added = max(end - len(self._prompt_text(output)), 0)
        return [max(offset - added, 0) for offset in offsets]


class ChatWriter(Writer):
    def __init__(
        self,
        request: ChatRequest,
        generation: Generation,
        settings: ServerSettings,
        form: ReplyForm | None,
    ) -> None:
        super().__init__(request, generation, settings)
        self._messages = (
            MessageMaker()
            if form is None
            else ReadingMessageMaker(form, request.include_reasoning is not False)
        )
        self._listed = request.top_logprobs or 0
        self._role = settings.response_role
        self._echo = ""
        continues = request.continue_final_message or request.add_generation_prompt is False
        if continues or request.echo:
            [last] = normalize_messages(request.messages[-1:])
            if continues:
                self._role = last["role"]
            if request.echo and last["role"] == self._role:
                self._echo = last["content"]
        self._begun_choices: set[int] = set()

    def _whole(self, outputs: Sequence[RequestOutput]) -> replies.ChatCompletion:
        [output] = outputs
        choices = [
            replies.ChatChoice(
                part.index,
                self._messages.message(part.index, self._role, self._echo, part.text),
                self._scores(part),
                self._messages.finish_reason(part.index, part.finish_reason),
                part.stop_reason,
                part.token_ids if self._returns_ids else UNSET,
            )
            for part in output.outputs
        ]
        prompt_token_ids = output.prompt_token_ids if self._returns_ids else UNSET
        prompt_logprobs = self._prompt_logprobs(self._jobs[0])
        return replies.ChatCompletion(
            *self._envelope, choices, self._usage(), prompt_token_ids, prompt_logprobs
        )

    def _chunk(self, job: Job, output: RequestOutput, part: CompletionOutput) -> replies.ChatChunk:
        delta = self._messages.delta(part.index, part.text, part.finished())
        reason = self._messages.finish_reason(part.index, part.finish_reason)
        choice = replies.ChatChunkChoice(part.index, delta, self._scores(part), reason)
        chunk = replies.ChatChunk(*self._envelope, [choice], self._usage_so_far())
        if part.index not in self._begun_choices:
            # The role comes with the first token. A chunk ahead of it would look like one.
            delta.role = self._role
            if self._echo:
                delta.content = self._echo + (delta.content or "")
            if self._returns_ids and not self._begun_choices:
                chunk.prompt_token_ids = output.prompt_token_ids
            self._begun_choices.add(part.index)
        if part.finish_reason is not None:
            choice.stop_reason = part.stop_reason
        if self._returns_ids:
            choice.token_ids = part.token_ids
        return chunk

    def _text_chunk(self, job: Job, text: str) -> replies.ChatChunk:
        choice = replies.ChatChunkChoice(0, self._messages.delta(0, text, False), None, None)
        return replies.ChatChunk(*self._envelope, [choice], self._usage_so_far())

    def _usage_chunk(self) -> replies.ChatChunk:
        return replies.ChatChunk(*self._envelope, [], self._usage())

    def _scores(self, part: CompletionOutput) -> replies.ChatLogprobs | None:
        if part.logprobs is None:
            return None
        return self._logprobs.for_chat(part.token_ids, part.logprobs, self._listed)

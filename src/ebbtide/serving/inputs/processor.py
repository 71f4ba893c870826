"""The one place where a request is checked against a loaded model, whatever its protocol."""

import copy
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.engine import EngineSettings
from ebbtide.request import MAX_BEAM_WIDTH, AdapterRef, BeamSpec, EngineRequest, ModelLimits
from ebbtide.sampling_params import SamplingParams, StructuredOutputsParams, checked_length_penalty
from ebbtide.serving.inputs.chat_plan import Chat, ChatPlan, ChatPlanner, with_turn_ends
from ebbtide.serving.inputs.images import ImageOptions, ImagePrompt, ImageReader
from ebbtide.serving.inputs.infill import infill
from ebbtide.serving.inputs.prompts import PromptEncoder
from ebbtide.serving.memory import sizes
from ebbtide.serving.output_processor import RequestState
from ebbtide.structured.checker import Constraint, GrammarChecker
from ebbtide.tokenizer.detokenizer import TokenPieces
from ebbtide.tokenizer.tokenizer import Tokenizer, required_tokenizer
from ebbtide.tokenizer.vocabulary import blank_vocabulary
from ebbtide.types import allowance
from ebbtide.types.arrays import Int32Array
from ebbtide.types.checks import (
    INT64_MAX,
    checked_integer,
    checked_text,
    refusal,
)
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError, SettingsError
from ebbtide.weights.files import ModelFiles

logger = logging.getLogger(__name__)

MAX_SALT_CHARACTERS = 4_096
MAX_BAD_WORD_TOKENS = 2**16  # of all a request's bad words, with and without a space in front
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow, and would change nothing
_NEUTRAL = SamplingParams()
_NOT_FOR_BEAMS = (
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
)


@dataclass(frozen=True, slots=True)
class RequestInput:
    """What a caller asks for one prompt, before any check. Every protocol translates into this."""

    prompt: object  # a `Chat`, or what `PromptEncoder.encode` takes
    params: SamplingParams  # inputs that share the object are checked once
    beam: BeamSpec | None = None
    priority: int = 0
    cache_salt: str | None = None
    add_special_tokens: bool | None = None  # by default, unless a chat template has written them
    truncate_prompt_tokens: int | None = None  # in place of the one in `params`
    has_own_length: bool = True  # if not, a prompt is not cut to make room for `max_tokens`
    adapter: AdapterRef | None = None
    suffix: str = ""  # the text that follows the output


@dataclass(frozen=True, slots=True)
class _Sampling:
    """Settings that have passed every check that needs no prompt."""

    given: SamplingParams  # kept so that no other object gets its id
    params: SamplingParams
    end_token_ids: tuple[int, ...]
    bad_words: tuple[tuple[int, ...], ...]
    beam: BeamSpec | None
    constraint: Constraint | None


class InputProcessor:
    """One model's. Any thread may use it, and every refusal is an `InvalidRequestError`."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        files: ModelFiles,
        limits: ModelLimits,
        settings: EngineSettings,
    ) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self.images = None
        if limits.vision is not None and tokenizer is not None:
            self.images = ImageReader(tokenizer, limits, settings.multimodal)
        self.prompts = PromptEncoder(tokenizer, limits, self.images)
        self._text_settings = settings.text
        self.vocabulary = (
            blank_vocabulary(limits.vocab_size) if tokenizer is None else tokenizer.vocabulary
        ).without(files.suppressed_token_ids)
        self.pieces = TokenPieces(self.vocabulary, limits.vocab_size)
        self._num_known_tokens = int(self.vocabulary.known[: limits.vocab_size].sum())
        self.default_fields = files.sampling_defaults
        try:
            SamplingParams(**self.default_fields)
        except InvalidRequestError as error:
            raise SettingsError(
                f"In the generation config of {files.name}, {error} Correct it with "
                "--override-generation-config."
            ) from None
        # As in vLLM, a max_new_tokens that the operator chose is a ceiling and not just a default.
        is_ceiling = settings.model.generation_config != "auto" or "max_new_tokens" in (
            settings.model.override_generation_config or {}
        )
        self._max_tokens_ceiling = self.default_fields.get("max_tokens") if is_ceiling else None

        end_token_ids = set(files.end_token_ids)
        own_end = None if tokenizer is None else tokenizer.eos_token_id
        if own_end is not None and own_end < limits.vocab_size:
            end_token_ids.add(own_end)
        if tokenizer is not None:
            end_token_ids = with_turn_ends(end_token_ids, tokenizer, limits.vocab_size)
        self._end_token_ids = tuple(sorted(end_token_ids))
        self._priority_is_idle = settings.scheduler.scheduling_policy != "priority"

    def sampling_params(self, **fields: Any) -> SamplingParams:
        """Fields that are None or absent take the generation config's value, or else vLLM's.

        `max_tokens=None` runs to the end of the context unless that config limits it.
        """
        merged = fields | {
            name: default
            for name, default in self.default_fields.items()
            if fields.get(name) is None
        }
        params = SamplingParams.from_optional(**merged)
        if self._max_tokens_ceiling is not None and params.max_tokens is not None:
            params.max_tokens = min(params.max_tokens, self._max_tokens_ceiling)
        return params

    @cached_property
    def chats(self) -> ChatPlanner:
        return ChatPlanner(
            required_tokenizer(self.tokenizer, "messages"),
            self._text_settings,
            None if self.images is None else self.images.spelling,
            self.limits.why_no_images,
        )

    @cached_property
    def grammars(self) -> GrammarChecker:
        return GrammarChecker(
            required_tokenizer(self.tokenizer, "structured_outputs"),
            self.limits.vocab_size,
            self._end_token_ids,
            self._text_settings.structured_outputs,
        )

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        """Those that the model has."""
        added = required_tokenizer(self.tokenizer, "suffix").get_added_vocab()
        return {token: id_ for token, id_ in added.items() if id_ < self.limits.vocab_size}

    def process(
        self,
        inputs: Sequence[RequestInput],
        new_id: Callable[[], int],
        place: str = "",
        tries_grammars: bool = False,
    ) -> list[RequestState]:
        """Renders, tokenises and checks them all. `place` names one of several in an error.

        A grammar's trial can take seconds, so `AsyncLLM` runs it elsewhere.
        """
        checked: dict[int, _Sampling] = {}  # by the identity of the params
        states = []
        for index, given in enumerate(inputs):
            try:
                state = self._process_one(given, checked, new_id(), index)
                if tries_grammars and state.constraint and not state.constraint.grammar.lark:
                    self.grammars.verify(state.constraint)
            except InvalidRequestError as error:
                if len(inputs) > 1:
                    error.args = (f"{place.format(index)}{error}",)
                error.__context__ = None  # its frames, like this one's, may hold a long text
                raise error.with_traceback(None) from None
            states.append(state)
            # Its images' files were counted as they were read.
            allowance.keep(
                sizes.front_bytes(state.request, None) - sizes.image_bytes(state.request)
            )
        return states

    def chat_token_ids(
        self,
        chat: Chat,
        asked: StructuredOutputsParams | None = None,
        add_special_tokens: bool = False,
    ) -> Int32Array:
        """Those of its prompt, even if that is longer than the context. No image is decoded."""
        prompt = self._prompt_of(self.chats.plan(*chat, asked=asked), chat.options)
        return self.prompts.encode_whole(prompt, add_special_tokens)

    def _prompt_of(self, plan: ChatPlan, options: ChatOptions) -> str | ImagePrompt:
        if self.images is None or not plan.images:
            return plan.prompt
        own = ImageOptions(options.mm_processor_kwargs, options.media_io_kwargs)
        return self.images.in_chat(plan.prompt, plan.images, own)

    def _process_one(
        self, given: RequestInput, checked: dict[int, _Sampling], request_id: int, index: int
    ) -> RequestState:
        source, params, form = given.prompt, given.params, None
        checkpoints: tuple[int, ...] = ()
        if is_chat := isinstance(source, Chat):
            plan = self.chats.plan(
                source.messages,
                source.options,
                self.limits.keeps_checkpoints,
                params.structured_outputs,
            )
            checkpoints = plan.checkpoints
            allowance.keep(plan.form.num_bytes)
            source = self._prompt_of(plan, source.options)
            params, form = plan.sampling_params(params), plan.form
        if id(params) not in checked:
            checked[id(params)] = self._check_sampling(params, given.beam)
        sampling = checked[id(params)]
        params = copy.copy(sampling.params)  # its lists may be long, and nothing changes them
        end_token_ids = sampling.end_token_ids
        if given.suffix:
            source, more_ends = infill(source, given.suffix, self._added_tokens)
            if not params.ignore_eos:
                end_token_ids = tuple(sorted({*end_token_ids, *more_ends}))
        keep = given.truncate_prompt_tokens
        prompt = self.prompts.encode(
            source,
            not is_chat if given.add_special_tokens is None else given.add_special_tokens,
            params.truncate_prompt_tokens if keep is None else keep,
            params.max_tokens if given.has_own_length else None,
            checkpoints,
        )
        self._fit_lengths(len(prompt.token_ids), params)
        request = EngineRequest(
            request_id,
            prompt.token_ids,
            params,
            end_token_ids,
            sampling.bad_words,
            sampling.beam,
            self._checked_priority(given.priority),
            _checked_salt(prompt.cache_salt if given.cache_salt is None else given.cache_salt),
            None if sampling.constraint is None else sampling.constraint.grammar,
            checkpoints=prompt.checkpoints,
            adapter=given.adapter,
            images=prompt.images,
        )
        return RequestState(request, prompt.text, self.pieces, index, form, sampling.constraint)

    def _check_sampling(self, given: SamplingParams, beam: BeamSpec | None) -> _Sampling:
        params = given.clone()
        if beam is not None:
            beam = self._checked_beam(beam, params)
        params.logprobs = self._checked_logprobs("logprobs", params.logprobs)
        params.prompt_logprobs = self._checked_logprobs("prompt_logprobs", params.prompt_logprobs)
        self.prompts.check_range("stop_token_ids", params.stop_token_ids or ())
        self.prompts.check_range("logit_bias", params.logit_bias or ())
        self.prompts.check_range("allowed_token_ids", params.allowed_token_ids or ())
        if params.stop:
            required_tokenizer(self.tokenizer, "stop")
        if not (params.skip_special_tokens or params.spaces_between_special_tokens):
            self._check_special_tokens_are_unspaced()
        if params.temperature < GREEDY_BELOW:
            params.temperature = 0.0
        if not 0 < params.top_k < self.limits.vocab_size:
            params.top_k = 0
        bad_words = self._encode_bad_words(params.bad_words or ())
        params.bad_words = []
        asked, params.structured_outputs = params.structured_outputs, None
        end_token_ids = () if params.ignore_eos and asked is None else self._end_token_ids
        self._check_something_is_allowed(params, bad_words, end_token_ids)
        constraint = None if asked is None else self.grammars.read(asked)
        return _Sampling(given, params, end_token_ids, bad_words, beam, constraint)

    def _fit_lengths(self, prompt_len: int, params: SamplingParams) -> None:
        """Lengths that would pass the context are cut to it."""
        context = self.limits.max_model_len
        room = context - prompt_len
        # A prompt that fills the context can be scored, but has no continuation.
        if room == 0 and params.max_tokens != 0 and params.prompt_logprobs is None:
            raise PromptTooLongError(
                f"prompt has {prompt_len:,} tokens, which fills this model's maximum context "
                f"length of {context:,} and leaves no room for output. Shorten it, or set "
                "max_tokens to 0 to score it.",
                prompt_len,
                context - 1,
            )
        params.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        params.min_tokens = min(params.min_tokens, params.max_tokens)

    def _checked_logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self._num_known_tokens if asked == -1 else asked
        if count > self.limits.max_logprobs:
            raise InvalidRequestError(
                f"{name} asks for {count:,} tokens at each position; the limit is "
                f"{self.limits.max_logprobs:,}. Ask for fewer, or raise --max-logprobs.",
                name,
            )
        return min(count, self._num_known_tokens)

    def _encode_bad_words(self, words: Collection[str]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is tokenized at the start of a text, and after a space."""
        if not words:
            return ()
        tokenizer = required_tokenizer(self.tokenizer, "bad_words")
        sequences: dict[tuple[int, ...], None] = {}
        num_tokens = 0
        for word in words:
            bare = word.lstrip()
            for spelling in (bare, " " + bare) if bare else (word,):
                token_ids = tokenizer.encode(spelling, add_special_tokens=False)
                num_tokens += len(token_ids)
                if num_tokens > MAX_BAD_WORD_TOKENS:
                    raise InvalidRequestError(
                        f"bad_words come to more than {MAX_BAD_WORD_TOKENS:,} tokens.", "bad_words"
                    )
                # A token that the model lacks can never be drawn, so it needs no ban.
                if token_ids and max(token_ids) < self.limits.vocab_size:
                    sequences[tuple(token_ids)] = None
        return tuple(sequences)

    def _check_special_tokens_are_unspaced(self) -> None:
        """BPE's decoders add no space, so there is none to leave out. Some others do."""
        if self.tokenizer is None:
            return
        spellings = map(str.encode, self.tokenizer.all_special_tokens)
        for token_id, spelling in zip(self.tokenizer.all_special_ids, spellings, strict=True):
            if self.pieces.with_special[token_id] == b" " + spelling:
                raise InvalidRequestError(
                    "spaces_between_special_tokens=False is not supported with this tokenizer, "
                    "whose decoder puts a space before every token. Leave it out.",
                    "spaces_between_special_tokens",
                )

    def _check_something_is_allowed(
        self,
        params: SamplingParams,
        bad_words: tuple[tuple[int, ...], ...],
        end_token_ids: tuple[int, ...],
    ) -> None:
        if params.allowed_token_ids is None:
            return
        banned = {word[0] for word in bad_words if len(word) == 1}
        if params.min_tokens:
            banned.update(end_token_ids, params.stop_token_ids or ())
        known = self.vocabulary.known
        if not any(
            token_id not in banned and token_id < len(known) and known[token_id]
            for token_id in params.allowed_token_ids
        ):
            raise InvalidRequestError(
                "No id in allowed_token_ids can be drawn: each is a bad word, an end token before "
                "min_tokens, or unknown to the tokenizer.",
                "allowed_token_ids",
            )

    def _checked_beam(self, beam: BeamSpec, params: SamplingParams) -> BeamSpec:
        width = checked_integer("beam_width", beam.width, 1, MAX_BEAM_WIDTH)
        if params.n > width:
            raise refusal("n", f"at most the beam width, {width}", params.n)
        for name in _NOT_FOR_BEAMS:
            value, neutral = getattr(params, name), getattr(_NEUTRAL, name)
            # The generation config's penalties are for sampling; nobody asked for them here.
            if value and value not in (neutral, self.default_fields.get(name)):
                raise InvalidRequestError(
                    f"{name} cannot be used with beam search, which ranks by raw logprobs.", name
                )
            setattr(params, name, neutral)
        return BeamSpec(width, checked_length_penalty(beam.length_penalty))

    def _checked_priority(self, priority: int) -> int:
        priority = checked_integer("priority", priority, -INT64_MAX)
        if priority and self._priority_is_idle:
            self._priority_is_idle = False  # said once
            logger.warning(
                "A request's priority has no effect without --scheduling-policy priority."
            )
        return priority


def _checked_salt(salt: object) -> str | None:
    if salt is None:
        return None
    text = checked_text("cache_salt", salt)
    if not 1 <= len(text) <= MAX_SALT_CHARACTERS:
        # The value is left out because a salt is a secret.
        raise InvalidRequestError(
            f"cache_salt must have 1 to {MAX_SALT_CHARACTERS:,} characters, not {len(text):,}.",
            "cache_salt",
        )
    return text

"""What the scheduler keeps for an open request and for each of its sequences."""

from dataclasses import dataclass, field

from ebbtide.kv_cache.manager import BlockHashes, SwapTicket
from ebbtide.request import EngineRequest
from ebbtide.scheduler.beams import BeamSearch
from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import SamplerSpec

NO_SLOT = -1
FRONT = -(1 << 64)  # a priority ahead of any that a request can have
_SERIAL_BITS = 40
_AGE_BITS = 64 + _SERIAL_BITS
_MASK_64 = (1 << 64) - 1


@dataclass(slots=True, eq=False)
class Request:
    """It begins as one sequence, which branches into choices or beams once the prompt is done."""

    source: EngineRequest
    arrival: int  # its number among the engine's requests
    arrival_step: int
    seed: int
    prompt_len: int
    max_len: int  # of prompt and output together
    stop_strings: tuple[bytes, ...]
    search: BeamSearch | None = None
    num_scored_tokens: int | None = None  # of the prompt; None unless it is being scored
    num_cached_tokens: int | None = None  # None until it first leaves the queue
    num_counted_tokens: int = 0  # of its prompt, in the engine's statistics
    scheduled_time: float = 0.0
    started: bool = False  # the prompt is computed, and the request has branched
    sequences: dict[int, "Sequence"] = field(default_factory=dict)  # the unfinished, by serial
    num_serials: int = 0
    num_running: int = 0  # of its sequences
    num_branches: int = 1  # how many sequences the first is still to become
    # These can be long, so all the choices' samplers share them.
    _logit_bias: tuple[tuple[int, float], ...] = ()
    _allowed_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        params, beam = self.source.params, self.source.beam
        if self.max_len > self.prompt_len:
            self.num_branches = beam.width if beam else params.n

    def new_sequence(self, choice: int, priority: int) -> "Sequence":
        sequence = Sequence(self, self.num_serials, choice)
        sequence.set_rank(priority, is_surplus=False)
        self.sequences[sequence.serial] = sequence
        self.num_serials += 1
        return sequence

    def sampler(self, choice: int) -> SamplerSpec:
        if self.search is not None:
            return SamplerSpec(self.prompt_len)  # a beam reads only the best tokens
        params = self.source.params
        if params.logit_bias and not self._logit_bias:
            self._logit_bias = tuple(params.logit_bias.items())
        if params.allowed_token_ids and not self._allowed_token_ids:
            self._allowed_token_ids = tuple(params.allowed_token_ids)
        return SamplerSpec(
            prompt_len=self.prompt_len,
            seed=self.seed,
            choice=choice,
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            min_tokens=params.min_tokens,
            end_token_ids=self.source.end_token_ids,
            logit_bias=self._logit_bias,
            allowed_token_ids=self._allowed_token_ids,
            bad_words=self.source.bad_word_token_ids,
        )


@dataclass(slots=True, eq=False)
class Sequence:
    """One choice or beam. While it has a slot, its tokens and lengths are in the flat tables."""

    request: Request
    serial: int  # unique within the request
    choice: int  # for a beam, its index among the live ones
    output: Int32Array | None = None  # its tokens after the prompt, if it has any and no slot
    slot: int = NO_SLOT
    priority: int = 0
    is_surplus: bool = False  # see `FairShare`
    rank: int = 0  # unique; the lower is served first and preempted last
    hashes: BlockHashes | None = None
    swapped: SwapTicket | None = None
    num_uncached: int | None = None  # while it waits: the tokens to compute, as last looked up
    tail: bytes = b""  # see `StopRules`
    spare_slots: tuple[int, ...] = ()  # kept for the sequences that it will branch into
    parked: bool = False  # a beam that has made its offer, and waits for the end of the round

    @property
    def age(self) -> int:
        """The rank that it would have if there were no priorities."""
        return (self.request.arrival << _SERIAL_BITS) + self.serial

    @property
    def standing(self) -> tuple[int, bool]:
        """The part of its rank that is not age, with the priority that was asked for."""
        asked = self.request.source.priority if self.priority == FRONT else self.priority
        return asked, self.is_surplus

    def set_rank(self, priority: int, is_surplus: bool) -> None:
        self.priority, self.is_surplus = priority, is_surplus
        self.rank = ((2 * priority + is_surplus) << _AGE_BITS) + self.age


def request_seed(given: int | None, engine_seed: int, arrival: int) -> int:
    """The request's own seed, or else output `arrival` of SplitMix64 started at the engine's."""
    if given is not None:
        return given & _MASK_64
    value = (engine_seed + (arrival + 1) * 0x9E3779B97F4A7C15) & _MASK_64
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return value ^ (value >> 31)

"""A toy model whose logits depend on the KV that it really reads through the block tables.

Its KV at a position is a digest of the token there and of the KV that the position attends to, so
a wrong, stale or missing block changes the answer. `solo` says what each request must give, with
no scheduler, blocks or batches at all.

A cache group is named by its window, None for full attention, or STATE. A recurrent state is a
digest of all the tokens that went into it.
"""

import copy
import functools
import hashlib
import itertools
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.request import PROMPT, BeamSpec, EngineRequest, ModelLimits, Vocabulary
from ebbtide.sampling_params import SamplingParams
from ebbtide.scheduler.budget.step_times import AttentionCost, NominalCosts, StepTimes
from ebbtide.types.cache import RecurrentStateSpec, attention_spec
from ebbtide.types.step import DRAW, NO_STATE, PENDING_TOKEN, ModelRunnerOutput, SamplerSpec, Span
from tests.scores import TokenScore, read_scores

PIECES = [b"<end>", b"a", b"b", b"c", b" ", b"ab", b"ca", b"bca", b"\xc3", b"\xa9", b"d", b"e"]
PIECES += [bytes([letter]) for letter in b"fghijklmnopqrstuvwxy"]
VOCAB_SIZE = len(PIECES)
EOS = 0
MASK = (1 << 63) - 1
STATE = "state"


def vocabulary(pieces=PIECES):
    offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
    special = np.arange(len(pieces)) == EOS
    return Vocabulary(b"".join(pieces), offsets, special, np.ones(len(pieces), np.bool_))


def digest(*numbers):
    return hash(numbers) & MASK


def kv_entry(token, position, earlier):
    return digest(token, position, *earlier)


def logprobs_from(entries):
    raw = hashlib.shake_128(repr(entries).encode()).digest(2 * VOCAB_SIZE)
    logits = np.frombuffer(raw, np.uint16) / 10_000
    return (logits - np.log(np.exp(logits).sum())).astype(np.float32)


def spec_of(window):
    return RecurrentStateSpec(1, 64, 64) if window == STATE else attention_spec(1, 1, 1, window)


def window_start(position, window):
    return 0 if window is None else max(0, position - window + 1)


def draw(logprobs, spec, tokens):
    values = logprobs.astype(np.float64)
    output = tokens[spec.prompt_len :]
    values -= spec.frequency_penalty * np.bincount(output, minlength=VOCAB_SIZE)
    if len(output) < spec.min_tokens:
        values[list(spec.end_token_ids)] = -np.inf
    if spec.temperature:
        key = repr((spec.seed, spec.choice, len(tokens))).encode()
        noise = np.frombuffer(hashlib.shake_128(key).digest(VOCAB_SIZE), np.uint8)
        values += spec.temperature * noise / 32
    return int(values.argmax())


def score(logprobs, token, num_top):
    order = np.argsort(-logprobs, kind="stable")
    rank = order.tolist().index(token) + 1
    best = order[:num_top]
    return TokenScore(float(logprobs[token]), rank, best.tolist(), logprobs[best].tolist())


class Reference:
    """The toy model over one growing list of tokens."""

    def __init__(self, windows):
        self.windows = windows
        self.tokens = []
        self.kv = [[] for _ in windows]

    def feed(self, token):
        position = len(self.tokens)
        self.tokens.append(int(token))
        for window, kv in zip(self.windows, self.kv, strict=True):
            if window == STATE:
                kv.append(digest(kv[-1] if kv else 0, int(token)))
            else:
                kv.append(kv_entry(int(token), position, kv[window_start(position, window) :]))
        return logprobs_from([kv[-1] for kv in self.kv])


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    ending: tuple | None = None  # reason, stop reason, bytes to trim
    logprob: float | None = None


@dataclass
class Answer:
    choices: dict = field(default_factory=lambda: defaultdict(Choice))
    prompt_scores: list | None = None
    num_cached_tokens: int | None = field(default=None, compare=False)


def ending_of(request, tokens):
    """Searches the whole text, with no state."""
    params, last = request.params, tokens[-1]
    pieces = [b"" if t == EOS and params.skip_special_tokens else PIECES[t] for t in tokens]
    text = b"".join(pieces)
    if len(tokens) > params.min_tokens:
        if last in (*request.eos_token_ids, *params.stop_token_ids):
            trim = 0 if params.include_stop_str_in_output else len(pieces[-1])
            return ("stop", None if last in request.eos_token_ids else last, trim)
        for end in range(len(text) - len(pieces[-1]) + 1, len(text) + 1):
            for stop in params.stop:
                if text[:end].endswith(stop.encode()):
                    kept = end if params.include_stop_str_in_output else end - len(stop.encode())
                    return ("stop", stop, len(text) - kept)
    return ("length", None, 0) if len(tokens) == params.max_tokens else None


def solo(request, windows=(None,)):
    params, prompt = request.params, request.prompt_token_ids.tolist()
    answer = Answer()
    after_prompt = Reference(windows)
    rows = [after_prompt.feed(token) for token in prompt]
    if params.prompt_logprobs is not None:
        pairs = zip(rows, prompt[1:], strict=False)
        answer.prompt_scores = [score(row, token, params.prompt_logprobs) for row, token in pairs]
    for index in range(params.n):
        spec = SamplerSpec(
            len(prompt),
            params.seed or 0,
            index,
            params.temperature,
            frequency_penalty=params.frequency_penalty,
            min_tokens=params.min_tokens,
            end_token_ids=(*request.eos_token_ids, *params.stop_token_ids),
        )
        choice, model, logprobs = answer.choices[index], copy.deepcopy(after_prompt), rows[-1]
        choice.ending = None if params.max_tokens else ("length", None, 0)
        while choice.ending is None:
            token = draw(logprobs, spec, model.tokens)
            choice.tokens.append(token)
            if params.logprobs is not None:
                choice.scores.append(score(logprobs, token, params.logprobs))
            choice.ending = ending_of(request, choice.tokens)
            logprobs = model.feed(token)
    return answer


class ToyRunner:
    """A runner and a block store in one."""

    overlaps = False

    def __init__(self, windows, block_size, swap_blocks):
        self.groups = windows
        self.windows = [window for window in windows if window != STATE]
        self.block_size = block_size
        # A block of state is the digest, and then the log of draft tokens.
        self.memory = [defaultdict(lambda: [-1] * block_size) for _ in windows]
        self.swap = {}
        self.swap_blocks = swap_blocks
        self.num_swapped_out = 0
        self.samplers = {}
        self.copies = {}  # by slot: the rows of the tables, as far as its last chunk read them
        self.steps = []  # the chunks of each, as (slot, start, count)
        self.mtp_steps = []
        self.guessed_states = {}  # by slot
        self.result = None
        self.spans = []

    def submit(self, batch):
        self.spans.append(Span("toy op", time.monotonic_ns(), time.monotonic_ns()))
        self.samplers.update(batch.new_samplers)
        chunks = list(zip(*(a.tolist() for a in (batch.slots, batch.starts, batch.counts))))  # noqa: B905
        (self.mtp_steps if batch.is_mtp else self.steps).append(chunks)
        assert len(set(batch.slots.tolist())) == len(chunks)
        assert (batch.counts > 0).all()
        assert (np.diff(batch.output_rows) >= 0).all()
        for slot, _ in batch.new_samplers:
            self.copies.pop(slot, None)
        entries = []
        for slot, start, count in chunks:
            self._check_copies(batch.tables, slot, start, start + count)
            for position in range(start, start + count):
                entries.append(self._compute(batch.tables, slot, position))
        assert (batch.states is not None) == (STATE in self.groups) or batch.is_mtp
        if STATE in self.groups:
            for entry, state in zip(entries, self._states(batch, chunks), strict=True):
                entry.append(state)
        positions = [p for _, start, count in chunks for p in range(start, start + count)]
        width = max([0, *batch.output_num_top.tolist()])
        scores, tokens = [], []
        for row, slot, target in zip(
            batch.output_rows, batch.output_slots, batch.output_targets, strict=True
        ):
            logprobs = logprobs_from(entries[row])
            history = batch.tables.tokens[slot, : positions[row] + 1].tolist()
            tokens.append(
                draw(logprobs, self.samplers[slot], history) if target == DRAW else target
            )
            scores.append(score(logprobs, tokens[-1], width))
        shape = (len(tokens), width)
        self.result = ModelRunnerOutput(
            np.array(tokens, np.int32),
            np.array([each.logprob for each in scores], np.float32),
            np.array([each.rank for each in scores], np.int32),
            np.array([each.top_token_ids for each in scores], np.int32).reshape(shape),
            np.array([each.top_logprobs for each in scores], np.float32).reshape(shape),
        )

    def _states(self, batch, chunks):
        """The state after each row. Its MTP head is the model itself, and so is always right."""
        memory, rows, states = self.memory[-1], batch.states, []
        if not batch.is_mtp:
            written = [*rows.targets.tolist(), *rows.checkpoint_blocks.tolist()]
            in_place = rows.sources[rows.sources == rows.targets].tolist()
            assert len(set(written)) == len(written)
            assert NO_STATE not in written
            assert [block for block in rows.sources.tolist() if block in written] == in_place
            assert (np.diff(rows.checkpoint_rows) > 0).all()
            checkpoints = dict(zip(rows.checkpoint_rows, rows.checkpoint_blocks, strict=True))
        for index, (slot, start, count) in enumerate(chunks):
            state = self.guessed_states[slot] if rows is None else self._read_state(rows, index)
            tokens = batch.tables.tokens[slot, start : start + count].tolist()
            first_row = len(states)
            for token in tokens:
                states.append(state := digest(state, token))
            if batch.is_mtp:
                self.guessed_states[slot] = state
                continue
            final = count - rows.num_drafts[index]
            memory[rows.targets[index]] = [states[first_row + final - 1], *tokens[final:]]
            for row in checkpoints.keys() & range(first_row, first_row + final):
                memory[checkpoints.pop(row)] = [states[row]]
        assert batch.is_mtp or not checkpoints
        return states

    def _read_state(self, rows, index):
        source, num_replayed = rows.sources[index], rows.num_replayed[index]
        state, *log = [0] if source == NO_STATE else self.memory[-1][source]
        assert num_replayed <= len(log)
        return functools.reduce(digest, log[:num_replayed], state)

    def _check_copies(self, tables, slot, start, stop):
        """A GPU keeps copies of the tables, and is sent only what can have changed."""
        size = self.block_size
        rows = [tables.tokens[slot, :stop].tolist()]
        rows += [table[slot, : -(-stop // size)].tolist() for table in tables.blocks]
        settled = [slice(start)]
        settled += [slice(window_start(start, w) // size, start // size) for w in self.windows]
        for row, copied, part in zip(rows, self.copies.get(slot, rows), settled, strict=True):
            assert row[: len(copied)][part] == copied[part]
        self.copies[slot] = rows

    def _compute(self, tables, slot, position):
        token, size = int(tables.tokens[slot, position]), self.block_size
        assert 0 <= token < VOCAB_SIZE
        entries = []
        for window, memory, table in zip(self.windows, self.memory, tables.blocks, strict=False):
            first = window_start(position, window)
            blocks = table[slot, first // size : position // size + 1].tolist()
            held = [entry for block in blocks for entry in memory[block]]
            entries.append(kv_entry(token, position, held[first % size :][: position - first]))
            memory[blocks[-1]][position % size] = entries[-1]
        return entries

    def collect(self):
        result, self.result = self.result, None
        return result

    def forget_samplers(self, slots):
        for slot in slots:
            self.samplers.pop(slot, None)

    def set_known_tokens(self, known):
        pass

    def start_profile(self):
        self.spans = []

    def stop_profile(self):
        return self.spans

    def copy(self, group, sources, targets):
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self.memory[group][target] = list(self.memory[group][source])

    def swap_out(self, group, blocks):
        if len(self.swap) + len(blocks) > self.swap_blocks:
            return None
        places = range(self.num_swapped_out, self.num_swapped_out + len(blocks))
        self.num_swapped_out += len(blocks)
        for place, block in zip(places, blocks.tolist(), strict=True):
            self.swap[place] = list(self.memory[group][block])
        return np.array(places, np.int32)

    def swap_in(self, group, places, blocks):
        for place, block in zip(places.tolist(), blocks.tolist(), strict=True):
            self.memory[group][block] = list(self.swap[place])

    def drop(self, group, places):
        for place in places.tolist():
            del self.swap[place]


class DelayedRunner:
    """Makes any runner overlap: it takes a snapshot at `submit`, and runs it only at `collect`.

    It stands in front of the block store too, whose calls take effect after the submitted steps.
    """

    overlaps = True

    def __init__(self, runner, store):
        self.runner = runner
        self.store = store
        self.submitted = deque()
        self.results = deque()
        self.last_drawn = {}
        self.num_pending_seen = 0
        self.num_overlapped = 0

    def submit(self, batch):
        assert len(self.submitted) + len(self.results) <= 1
        self.num_overlapped += bool(self.submitted or self.results)
        self.submitted.append(copy.deepcopy(batch))

    def sample(self, masks):
        (batch,) = self.submitted
        assert batch.masks_follow
        assert not self.results
        batch.masks, batch.masks_follow = masks, False

    def collect(self):
        if not self.results:
            self._run_next()
        return self.results.popleft()

    def _run_next(self):
        batch = self.submitted.popleft()
        for slot, start in zip(batch.slots.tolist(), batch.starts.tolist(), strict=True):
            if batch.tables.tokens[slot, start] == PENDING_TOKEN:
                batch.tables.tokens[slot, start] = self.last_drawn[slot]
                self.num_pending_seen += 1
        self.runner.submit(batch)
        result = copy.deepcopy(self.runner.collect())
        draws = batch.output_targets == DRAW
        slots, tokens = batch.output_slots[draws].tolist(), result.token_ids[draws].tolist()
        self.last_drawn = dict(zip(slots, tokens, strict=True))
        self.results.append(result)

    def __getattr__(self, name):
        if name not in ("copy", "swap_out", "swap_in", "drop"):
            return getattr(self.runner, name)
        while self.submitted and not self.submitted[0].masks_follow:
            self._run_next()
        if self.submitted:  # a fork's copy, of a sequence that is not in that step
            assert name in ("copy", "drop")
        return getattr(self.store, name)


def erratic_times(settings):
    """For settings that bound a step's time: a clock by which steps take from 2 ms to 2 s."""
    if not settings.bounds_step_time:
        return None
    costs = NominalCosts(0.01, 0.002, 0.001, (AttentionCost(None, 1e-5, 2e-5),), 0.02, 0.1)
    lengths = itertools.cycle(np.random.default_rng(0).lognormal(-3, 1.3, 101).tolist())
    return StepTimes(costs, itertools.accumulate(lengths).__next__)


class Driver:
    """Steps an engine and gathers what it says, checking the order in which it says it."""

    def __init__(self, engine, blocks):
        self.engine = engine
        self.blocks = blocks
        self.answers = defaultdict(Answer)
        self.start_order = []
        self._params = {}

    def step(self):
        for request_id, request in self.engine._scheduler.committer.requests.items():
            self._params[request_id] = request.source.params
        outputs = self.engine.step()
        if self.engine.awaits_disk:
            time.sleep(0.002)
        for started in outputs.started:
            assert started.request_id not in self.start_order
            self.start_order.append(started.request_id)
            answer = self.answers[started.request_id]
            if self._params[started.request_id].prompt_logprobs is not None:
                answer.prompt_scores = answer.prompt_scores or []
            answer.num_cached_tokens = started.num_cached_tokens
        columns = (outputs.request_ids, outputs.choices, outputs.token_ids)
        for request_id, number, token in zip(*columns, strict=True):
            assert request_id in self.start_order
            choice = self.answers[int(request_id)].choices[int(number)]
            assert choice.ending is None
            choice.tokens.append(int(token))
        for scores in outputs.scores:
            answer = self.answers[scores.request_id]
            read = read_scores(scores, self._params[scores.request_id])
            if scores.choice == PROMPT:
                answer.prompt_scores = (answer.prompt_scores or []) + read
            else:
                answer.choices[scores.choice].scores += read
        for finished in outputs.finished:
            choice = self.answers[finished.request_id].choices[finished.choice]
            assert choice.ending is None
            choice.ending = (finished.reason, finished.stop_reason, finished.trim_bytes)
            choice.logprob = finished.cumulative_logprob
        return outputs

    def run(self, *requests):
        """Adds the requests, steps until all is done, and checks that nothing is still held."""
        for request in requests:
            self.engine.add(request)
        for _ in range(20_000):
            if not self.engine.has_work:
                break
            self.step()
            assert not self.engine.stalled
        assert not self.engine.has_work
        assert (self.engine.num_running, self.engine.num_waiting) == (0, 0)
        assert self.blocks.live_blocks == 0
        self.blocks.check()
        return [self.answers[request.request_id] for request in requests]


class Toy(Driver):
    def __init__(
        self,
        num_blocks=256,
        block_size=16,
        max_model_len=256,
        windows=(None,),
        caching=True,
        swap_blocks=1000,
        overlaps=False,
        maps_ahead=False,
        seed=0,
        num_states=None,
        **settings,
    ):
        self.num_states = num_states
        self.settings = SchedulerSettings(**{"max_num_seqs": 16, **settings})
        self.runner = ToyRunner(windows, block_size, swap_blocks)
        self.front = DelayedRunner(self.runner, self.runner) if overlaps else self.runner
        blocks = self.make_blocks(
            num_blocks,
            block_size=block_size,
            max_slots=self.settings.max_num_seqs,
            max_model_len=max_model_len,
            specs=[spec_of(window) for window in windows],
            enable_prefix_caching=caching,
            store=self.front,
        )
        blocks.maps_ahead = maps_ahead
        limits = ModelLimits(max_model_len, VOCAB_SIZE, self.settings.max_num_seqs, 20)
        speculator = self.make_speculator(blocks)
        parts = (self.front, blocks, self.settings, limits, seed, vocabulary(), speculator)
        engine = Engine(*parts, step_times=self.make_step_times())
        super().__init__(engine, blocks)

    def make_blocks(self, num_blocks, specs, store, **options):
        return BlockManager.simulated(
            num_blocks, specs=specs, store=store, num_states=self.num_states, **options
        )

    def make_step_times(self):
        return erratic_times(self.settings)

    def make_speculator(self, blocks):
        return None

    def run(self, *requests):
        answers = super().run(*requests)
        assert not self.runner.swap
        return answers

    @property
    def tokens_computed(self):
        return sum(count for step in self.runner.steps for _, _, count in step)


def prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    """Prompts of one seed begin alike."""
    return np.random.default_rng(seed).integers(1, vocab_size, 1024, np.int32)[:length]


def request(
    request_id,
    tokens,
    *,
    eos=(),
    beam=None,
    priority=0,
    salt=None,
    group=None,
    checkpoints=(),
    **params,
):
    return EngineRequest(
        request_id,
        np.array(tokens, np.int32),
        SamplingParams(**{"temperature": 0, **params}),
        eos_token_ids=eos,
        beam=None if beam is None else BeamSpec(*beam),
        priority=priority,
        cache_salt=salt,
        group=group,
        checkpoints=checkpoints,
    )

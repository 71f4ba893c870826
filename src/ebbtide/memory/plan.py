"""The memory plan: a line for everything but the KV cache, which gets the rest."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, TypeAlias

from ebbtide.config.choices import Choice, derived
from ebbtide.config.memory import BudgetSettings
from ebbtide.memory.lease import LEAST_REQUEST_BYTES, Lease
from ebbtide.memory.needs import ModelNeeds
from ebbtide.platform.system import HostMemory
from ebbtide.types.sizes import KIB, MIB, format_bytes, round_up

# Proportional set sizes after a flood, on x86-64 Linux. The tests hold the sum to what is measured.
_RUNTIME_BYTES = 52 * MIB  # Python, NumPy, the native modules and the heap of a busy engine
_THREAD_BYTES = 256 * KIB
_TORCH_BYTES = 200 * MIB  # in each of several ranks: its CPU build, and room for an exchange
_HTTP_BYTES = 46 * MIB
# With no HTTP process the engine's own renders prompts and outputs, and shares no library's pages.
_FRONTEND_BYTES = 16 * MIB
_TOKENIZER_BYTES = 2 * MIB
# Large vocabularies, such as Llama 3's, have over two merges an id, and small ones about one.
_SMALL_TOKENIZER_BYTES_PER_ID = 240
_LARGE_TOKENIZER_BYTES_PER_ID = 420
_UNIGRAM_BYTES_PER_ID = 1200  # as XLM-R's, with its trie
_MOST_IDS_OF_SMALL_TOKENIZER = 1 << 16
_OVERRUN_STEP = 2 * MIB
_REQUESTS_BEFORE_IMAGES = 128 * MIB  # what they may borrow in any case, if that is half of all
# Of the memory that is left beside one whole sequence, which a preset's steps may take as scratch.
SHARE_FOR_STEPS = 1 / 8

Row: TypeAlias = tuple[str, int, str]  # a label, bytes and a note


def tokenizer_bytes(vocab_size: int, is_unigram: bool = False) -> int:
    if is_unigram:
        return _TOKENIZER_BYTES + vocab_size * _UNIGRAM_BYTES_PER_ID
    is_small = vocab_size <= _MOST_IDS_OF_SMALL_TOKENIZER
    per_id = _SMALL_TOKENIZER_BYTES_PER_ID if is_small else _LARGE_TOKENIZER_BYTES_PER_ID
    return _TOKENIZER_BYTES + vocab_size * per_id


def tokenizer_loading_bytes(vocab_size: int) -> int:
    """What comes on top while its file is parsed."""
    return 2 * tokenizer_bytes(vocab_size)


def format_rows(rows: list[Row]) -> list[str]:
    width = max(len(label) for label, _, _ in rows)
    return [
        f"  {label:{width}} {format_bytes(size):>12}  {note}".rstrip() for label, size, note in rows
    ]


@dataclass(frozen=True)
class RankCount:
    """Of tensor parallelism."""

    total: int = 1
    on_machine: int = 1  # the most on any one


@dataclass(frozen=True)
class MemoryPlan:
    """For the host's memory. A backend that has memory of its own supplies a subclass."""

    other_remedies: ClassVar[str] = ""  # sentences for the refusal of a model that is too large

    limit: int
    may_raise_limit: bool  # it is a default that followed what was available
    serving: bool  # whether there is an HTTP process
    elastic: bool
    num_threads: int
    ranks: RankCount
    models: tuple[ModelNeeds, ...] = ()
    overrun: int = 0  # what the engine's process was last measured to hold beyond its plan

    def pool(self, host: HostMemory) -> HostMemory:
        """The memory that the limit is for."""
        return host

    def checked(self) -> Self:
        """For a plan that is within `limit`. Raises SettingsError if it passes another limit."""
        return self

    def after_measuring(self, resident: int, of_models: int) -> Self:
        """Takes the engine's resident bytes, and what its models can hold of the limit now."""
        overrun = max(resident - self.shared["runtime"] - of_models, 0)
        return replace(self, overrun=round_up(overrun, _OVERRUN_STEP))

    def step_growth(self, model: ModelNeeds) -> float:
        """By how many times their size the steps of the plan's only model may grow."""
        # A sliding window holds a step's tokens beyond its own.
        doubled = replace(model, max_chunk=2 * model.max_chunk)
        in_windows = doubled.sequence_bytes - model.sequence_bytes
        if model.max_blocks and in_windows:
            return 0  # a cache of a set size has no room for more
        of_a_step = sum(model.scratch.values()) + model.tables + in_windows
        return SHARE_FOR_STEPS * (self.kv_bytes - model.least_kv_bytes) / of_a_step

    def limit_choices(self, settings: BudgetSettings, replicas: int | None) -> dict[str, Choice]:
        """What the limits that were not given have come to, with `replicas` on this machine."""
        if settings.memory_limit is not None:
            return {}
        rule = "most of what is available now"
        if settings.gpu_memory_utilization is not None:
            rule = "the share that gpu-memory-utilization gives"
        if replicas:
            rule = f"for each of {replicas} replicas, of {rule}"
        return {"memory_limit": derived(self.limit, f"{format_bytes(self.limit)}, {rule}")}

    @cached_property
    def shared(self) -> dict[str, int]:
        """What is charged all the time, by use."""
        return self.of_processes

    @cached_property
    def of_processes(self) -> dict[str, int]:
        """The host memory that belongs to no one model."""
        of_rank = _RUNTIME_BYTES + (_TORCH_BYTES if self.ranks.total > 1 else 0)
        shared = {
            "runtime": self.ranks.on_machine * of_rank + self.num_threads * _THREAD_BYTES,
            "tokenizers": sum(model.tokenizer for model in self.models),
            "disk_cache": sum(model.disk_cache for model in self.models),
        }
        if self.serving:
            shared |= {"http": _HTTP_BYTES, "requests": LEAST_REQUEST_BYTES}
        else:
            shared["runtime"] += _FRONTEND_BYTES
        return shared

    @property
    def non_kv_bytes(self) -> int:
        """With every model loaded."""
        return sum(self.shared.values()) + sum(model.loaded_bytes for model in self.models)

    @property
    def kv_bytes(self) -> int:
        """What all the models share when all are loaded. Negative if they cannot be."""
        return self.limit - self.non_kv_bytes

    def kv_bytes_alone(self, model: ModelNeeds) -> int:
        """What one model can have once the others have given up all that they can."""
        if self.elastic:
            return self.limit - sum(self.shared.values()) - model.loaded_bytes
        others = (other for other in self.models if other.name != model.name)
        return self.kv_bytes - sum(other.least_kv_bytes for other in others)

    @property
    def least_limit(self) -> int:
        """The smallest limit under which every model can serve its whole context."""
        slack = [self.kv_bytes_alone(model) - model.least_kv_bytes for model in self.models]
        return self.limit - min(slack, default=self.kv_bytes)

    @property
    def takes_turns(self) -> bool:
        """Whether the models' weights are too much to keep loaded together."""
        working = sum(model.working_bytes for model in self.models)
        return len(self.models) > 1 and self.kv_bytes < working

    def charges(self, lease: Lease) -> dict[str, int]:
        """`shared` as it is now."""
        return self.shared | ({"requests": lease.granted} if self.serving else {})

    def lease(self, asked: int) -> Lease:
        """Requests may borrow from the KV cache, but never the room for one whole sequence.

        Nor that for an image, which could not be encoded while waiting requests held its memory.
        """
        if self.elastic and self.models:
            slack = min(self.kv_bytes_alone(model) - model.sequence_bytes for model in self.models)
            usual = (slack if self.takes_turns else self.kv_bytes) // 2
        else:
            usual = slack = self.limit - self.least_limit
        for_images = max((model.image_bytes for model in self.models), default=0)
        slack -= max(min(for_images, slack - min(slack // 2, _REQUESTS_BEFORE_IMAGES)), 0)
        return self._lease_within(asked, usual, slack, self.overrun)

    def sure_room(self, model: ModelNeeds) -> int:
        """`kv_bytes_alone`, when requests have borrowed all that they may."""
        borrowed = sum(self.charges(self.lease(self.limit)).values()) - sum(self.shared.values())
        return self.kv_bytes_alone(model) - borrowed

    @property
    def host_room_for_images(self) -> int:
        """For each model's pixels and encodings, if `limit` is for a device's memory."""
        return 0

    def _lease_within(self, asked: int, usual: int, slack: int, overrun: int) -> Lease:
        most = LEAST_REQUEST_BYTES + slack
        granted = max(LEAST_REQUEST_BYTES, min(asked, most))
        planned = _HTTP_BYTES + self.of_processes["tokenizers"]
        return Lease(granted, LEAST_REQUEST_BYTES + min(usual, slack), most, planned, overrun)

    def kv_room(self, model: ModelNeeds) -> int:
        """The room that the model's cache size is stated for."""
        if self.elastic and not self.takes_turns and model.concurrency(self.kv_bytes) >= 1:
            return self.kv_bytes
        return self.kv_bytes_alone(model)

    def table(self) -> list[str]:
        title = f"Memory plan for a limit of {format_bytes(self.limit)}{self._whose_host()}:"
        return [title, *format_rows(self._rows())]

    def cache_sizes(self) -> list[str]:
        lines = []
        for model in self.models:
            room = self.kv_room(model)
            whose = f" ({model.name})" if len(self.models) > 1 else ""
            if not model.specs:
                lines.append(f"Longest input: {model.context:,} tokens{whose}")
                continue
            lines.append(f"KV cache size: {model.tokens_in(room):,} tokens{whose}")
            lines.append(
                f"Maximum concurrency for {model.context:,} tokens per request: "
                f"{model.concurrency(room):.2f}x{whose}"
            )
            if sizes := model.token_bytes:
                windowed = "".join(
                    f", and {size:,} more within a window of {window:,} tokens"
                    for window, size in sizes.items()
                    if window
                )
                lines.append(f"KV cache per token: {sizes.get(None, 0):,} bytes{windowed}{whose}")
            if model.state_bytes:
                lines.append(
                    f"Recurrent state: {format_bytes(model.state_bytes)} for each sequence and "
                    f"each checkpoint; the KV cache holds at most {model.states_in(room):,}{whose}"
                )
        return lines

    def _whose_host(self) -> str:
        total, on_machine = self.ranks.total, self.ranks.on_machine
        if on_machine < total:
            return f" on each machine, with up to {on_machine} of the {total} ranks"
        return f", with {total} ranks" if total > 1 else ""

    def _rows(self) -> list[Row]:
        rows = []
        for model in self.models:
            whose = f" of {model.name}" if len(self.models) > 1 else ""
            uses = {"weights": model.weights - model.draft_weights}
            if model.draft_weights:
                uses["draft weights"] = model.draft_weights
            uses |= model.scratch
            if model.specs:
                uses["sequence tables"] = model.tables
            notes = {"activations": f"{model.token_budget:,} tokens a step"}
            if model.longest_pass:
                notes["activations"] += (
                    f"; a larger one borrows up to {format_bytes(model.longest_pass)}"
                )
            if self.ranks.total > 1 and model.specs:
                of_rank = uses["weights"] // model.layouts[0].num_ranks
                notes["weights"] = f"{format_bytes(of_rank)} on each rank"
                notes["draft weights"] = "on rank 0"
            for use, size in uses.items():
                rows.append((use.replace("_", " ").capitalize() + whose, size, notes.get(use, "")))
        total = ("Total without the KV cache", self.non_kv_bytes, "")
        return [*rows, *self._shared_rows(), total, self._kv_row(), *self._image_rows()]

    def _image_rows(self) -> list[Row]:
        rows = []
        for model in self.models:
            if model.images is None:
                continue
            whose = f" of {model.name}" if len(self.models) > 1 else ""
            source = "from the KV cache" if self.elastic else "from what is left"
            room = self.sure_room(model) - model.working_bytes
            room -= model.least_kv_bytes if model.static_blocks else 0
            left = format_bytes(max(room - model.images.tower, 0))
            note = f"for a photo of 48 megapixels; one that needs over {left} is refused"
            rows.append((f"Vision tower{whose}", model.images.tower, f"{source}, once images come"))
            rows.append((f"Encoding an image{whose}", model.images.work, note))
        return rows

    def _shared_rows(self) -> list[Row]:
        rows = [("Swap buffers", 0, "swap on tmpfs is charged as it is used")]
        if size := self.shared["disk_cache"]:
            rows.append(("Disk cache", size, "buffers and index of the prefixes on disk"))
        rows.append(("Tokenizers", self.shared["tokenizers"], ""))
        rows.append(("Runtime", self.shared["runtime"], ""))
        if self.serving:
            rows.append(("HTTP process", self.shared["http"], ""))
            note = f"up to {format_bytes(self.lease(0).room)} under load, from the KV cache"
            rows.append(("Queued prompts and replies", self.shared["requests"], note))
        return rows

    def _kv_row(self) -> Row:
        cached = [model for model in self.models if model.specs]
        if self.models and not cached:
            return ("Free", max(self.kv_bytes, 0), "for requests, and for models that are added")
        capped = sum(model.least_kv_bytes for model in cached)
        if not self.elastic:
            return ("KV cache", capped, "backed from the start")
        if self.takes_turns:
            least = min(self.kv_bytes_alone(model) for model in self.models)
            return ("KV cache", least, "with one model loaded; the models take turns")
        if all(model.max_blocks for model in cached):
            return ("KV cache", min(capped, self.kv_bytes), "backed as it is used")
        return ("KV cache", self.kv_bytes, "backed as it is used")

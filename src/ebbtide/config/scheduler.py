"""Settings of one model's scheduler."""

from dataclasses import dataclass
from typing import Literal

from ebbtide.config.declare import setting
from ebbtide.config.parsing.values import parse_seconds
from ebbtide.types.errors import SettingsError

DEFAULT_TOKEN_BUDGET = 2048
DEFAULT_STEP_SECONDS = 0.2


@dataclass(frozen=True)
class SchedulerSettings:
    preset: Literal["latency", "throughput", "offline"] | None = setting(
        None,
        "Sizes the steps for a goal: the quickest first token, the most tokens from a server, or "
        "the most from a batch job. Your own settings win, and no answer changes.",
        why="with no preset, the defaults suit a mixed load",
    )
    max_num_seqs: int = setting(
        128,
        "The most sequences in one step. Each choice and beam is one. On a GPU the default is 256, "
        "or 1,024 from 70 GiB.",
        minimum=1,
        maximum=8192,
        why="on a CPU a larger batch is hardly faster, and slows every stream",
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "The most tokens in one step: 2048 (8192 on a GPU from 70 GiB), or the whole context "
        "without chunked prefill.",
        minimum=1,
        maximum=1 << 22,
    )
    target_step_seconds: float | None = setting(
        None,
        "The time that a step should take while any request decodes; steps of only prompts get "
        "four times as long. 0 is no bound. Default: 0.2 in a server and `AsyncLLMEngine` without "
        "`max_num_batched_tokens`, otherwise 0.",
        minimum=0,
        maximum=3600,
        parse=parse_seconds,
    )
    long_prefill_token_threshold: int = setting(
        0,
        "The most tokens of one prompt in a step; 0 is no limit.",
        minimum=0,
        why="a server's prompts share each step without it",
    )
    enable_chunked_prefill: bool = setting(
        True,
        "Split a prompt over several steps, so that it does not hold up running requests.",
        why="a long prompt then holds up others for one step at a time",
    )
    scheduling_policy: Literal["fcfs", "priority"] = setting(
        "fcfs",
        "Serve in order of arrival, or by each request's `priority`, lowest first.",
        why="clients cannot push ahead of each other",
    )
    preemption_mode: Literal["recompute", "swap"] = setting(
        "recompute",
        "Whether a sequence that must give up its KV cache drops it or swaps it out.",
        why="it needs no swap file, and what is still cached is not computed again",
    )
    num_lookahead_slots: int = setting(
        0,
        "KV positions kept ready beyond each sequence's last token.",
        minimum=0,
        maximum=1024,
        why="drafts and further steps reserve their own",
    )
    num_scheduler_steps: int = setting(
        1,
        "Decode steps run for each scheduling decision.",
        minimum=1,
        maximum=1024,
        why="a decision costs little, and steps that are decided ahead have no drafts",
    )
    multi_step_stream_outputs: bool = setting(
        True,
        "With several steps to a decision, send tokens after each, not after the last.",
        why="streams stay even",
    )

    @property
    def leaves_token_budget_open(self) -> bool:
        """To the backend. Without chunked prefill it follows the context."""
        return self.max_num_batched_tokens is None and self.enable_chunked_prefill

    @property
    def longest_chunk(self) -> int | None:
        return (self.long_prefill_token_threshold or None) if self.enable_chunked_prefill else None

    @property
    def bounds_step_time(self) -> bool:
        return self.enable_chunked_prefill and bool(self.target_step_seconds)

    def token_budget(self, max_model_len: int) -> int:
        """The most tokens that a step holds, for a model with this context."""
        budget = self.max_num_batched_tokens
        if self.enable_chunked_prefill:
            return budget or DEFAULT_TOKEN_BUDGET
        if budget is None:
            return max(max_model_len, DEFAULT_TOKEN_BUDGET)
        if budget < max_model_len:
            raise SettingsError(
                f"max_num_batched_tokens is {budget:,}, but without chunked prefill a step must "
                f"hold a whole context of {max_model_len:,} tokens. Raise it, lower max_model_len "
                "or enable chunked prefill."
            )
        return budget

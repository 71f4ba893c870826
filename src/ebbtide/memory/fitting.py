"""Chooses the limit and fits models into it, or refuses them with the settings that would fit."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.plan import MemoryPlan
from ebbtide.platform.system import HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, format_bytes, size_flag

logger = logging.getLogger(__name__)

# On a busy host the default limit is raised until this much context fits.
_USEFUL_CONTEXT = 2048
_AMPLE_CONTEXT = 32_768  # that is worth smaller steps than a backend would choose
_SMALLER_TOKEN_BUDGETS = (1024, 512, 256, 128)


class Sizer(Protocol):
    def __call__(self, context: int, token_budget: int | None = None) -> ModelNeeds:
        """What a model would need with this context, and its own token budget or another."""


@dataclass(frozen=True)
class Candidate:
    """A model that is to join a plan."""

    size: Sizer
    context: int
    context_was_set: bool  # by the user, so that it may not be lowered
    smaller_formats: Mapping[str, Sequence[str]]  # by setting, the most exact first
    in_format: Callable[[str, str], Sizer]  # takes a setting and one of its formats
    cap_reason: str = ""  # where the KV cache's set size comes from, if not from a flag

    @property
    def modest_context(self) -> int:
        return self.context if self.context_was_set else min(self.context, _USEFUL_CONTEXT)


def _raise_default_limit(
    plan: MemoryPlan, candidates: Sequence[Candidate], host: HostMemory
) -> MemoryPlan:
    """What is available is a figure of the moment, and no reason to refuse what the host holds."""
    modest = [each.size(each.modest_context) for each in candidates]
    wanted = replace(plan, models=(*plan.models, *modest))
    # Twice the KV, since requests are left a part of it.
    needed = min(wanted.least_limit + sum(model.working_bytes * 2 for model in modest), host.total)
    if needed <= plan.limit:
        return plan
    logger.warning(
        "The host has %s available of %s, so the memory limit is set to %s, about the least that "
        "will do. Free some memory, or set --memory-limit.",
        *map(format_bytes, (host.available, host.total, needed)),
    )
    return replace(plan, limit=needed)


def fit_models(plan: MemoryPlan, candidates: Sequence[Candidate], host: HostMemory) -> MemoryPlan:
    """Returns the plan with the candidates in it. Raises SettingsError if there is none."""
    if plan.may_raise_limit:
        plan = _raise_default_limit(plan, candidates, host)
    present = plan.models
    # Each is fitted beside the others at their smallest, and then takes its place among them.
    models = [each.size(_least_context(each)) for each in candidates]
    for index, candidate in enumerate(candidates):
        others = replace(plan, models=(*present, *models[:index], *models[index + 1 :]))
        models[index] = _fit(others, candidate)
    plan = replace(plan, models=(*present, *models))
    if plan.least_limit > plan.limit:
        raise SettingsError(
            f"the models need a memory limit of {size_flag(plan.least_limit)} together, and it is "
            f"{format_bytes(plan.limit)}. Raise the limit, or remove a model."
        )
    for candidate, model in zip(candidates, models, strict=True):
        if model.context < candidate.context:
            logger.warning(
                "The context of %s is lowered from %s to %s tokens, which is what fits. "
                "All of it would with %s.",
                *(model.name, f"{candidate.context:,}", f"{model.context:,}"),
                _more_memory(plan, candidate.size(candidate.context)),
            )
    return plan.checked()


def smaller_token_budget(
    others: MemoryPlan, candidate: Candidate, budgets: Sequence[int]
) -> int | None:
    """For a model whose own budget leaves no ample context: the first of `budgets` that does, or
    else the last, if the model fits with it at all."""
    ample = (
        candidate.context if candidate.context_was_set else min(candidate.context, _AMPLE_CONTEXT)
    )
    if not budgets or _fits(others, candidate.size(ample)):
        return None
    if not _fits(others, candidate.size(candidate.modest_context, budgets[-1])):
        return None
    fitting = (budget for budget in budgets if _fits(others, candidate.size(ample, budget)))
    return next(fitting, budgets[-1])


def _least_context(candidate: Candidate) -> int:
    return candidate.context if candidate.context_was_set else 1


def _fit(others: MemoryPlan, candidate: Candidate) -> ModelNeeds:
    def fits(context: int, spare: float = 0.0) -> bool:
        return _fits(others, candidate.size(context), spare)

    context = candidate.context
    if not fits(context):
        longest = _longest(context, fits)
        if candidate.context_was_set or not longest:
            raise SettingsError(_refusal(others, candidate, longest))
        # A server's queue and replies borrow from the KV room, so one sequence must not fill it.
        context = (others.serving and _longest(context, lambda n: fits(n, spare=0.25))) or longest
    model = candidate.size(context)
    if others.elastic:
        return model
    return replace(model, static_blocks=model.static_blocks_in(_room(others, model)))


def _room(others: MemoryPlan, model: ModelNeeds) -> int:
    plan = replace(others, models=(*others.models, model))
    if plan.elastic or model.max_blocks or not model.specs:
        return plan.kv_bytes_alone(model)
    # Static caches of no set size divide what is left. Requests cannot borrow from them.
    left = plan.kv_bytes - sum(each.least_kv_bytes for each in plan.models if each.max_blocks)
    left -= sum(each.longest_pass for each in plan.models)
    if plan.serving:
        left -= min(plan.kv_bytes // 8, GIB)
    # Nor can images. They get up to half of what one sequence of each model leaves.
    unsized = [each for each in plan.models if each.specs and not each.max_blocks]
    spare = left - sum(each.sequence_bytes for each in unsized)
    left -= min(max(each.image_bytes for each in plan.models), max(spare, 0) // 2)
    return left // len(unsized)


def _fits(others: MemoryPlan, model: ModelNeeds, spare: float = 0.0) -> bool:
    room = _room(others, model)
    holds_a_sequence = model.concurrency(room) >= 1 and model.sequence_bytes <= room * (1 - spare)
    return holds_a_sequence and model.least_kv_bytes <= room


def _longest(context: int, fits: Callable[[int], bool]) -> int:
    """The longest context that fits, or 0."""
    return bisect_left(range(1, context + 1), True, key=lambda length: not fits(length))


def _refusal(others: MemoryPlan, candidate: Candidate, longest: int) -> str:
    model = candidate.size(candidate.context)
    plan = replace(others, models=(*others.models, model))
    remedies = [_more_memory(plan, model)]
    if longest:
        remedies.append(f"--max-model-len {longest}")
    for budget in _SMALLER_TOKEN_BUDGETS:
        context = candidate.context if candidate.context_was_set else min(candidate.context, budget)
        if budget < model.token_budget and _fits(others, candidate.size(context, budget)):
            remedies.append(f"--max-num-batched-tokens {budget}")
            break
    remedies += _formats_that_fit(others, candidate)
    advice = f"It would fit with {', or with '.join(remedies)}.{plan.other_remedies}"
    if candidate.cap_reason:
        advice += f" The cache's size is {candidate.cap_reason}."
    if _is_capped_too_low(model):
        return (
            f"the KV cache of {model.name} is set to "
            f"{model.tokens_in(model.least_kv_bytes):,} tokens, too few for one sequence of "
            f"{model.context:,}. {advice}"
        )
    kv_use = "the KV cache as set" if model.max_blocks else f"the KV of {model.context:,} tokens"
    if not model.specs:
        kv_use = f"an input of {model.context:,} tokens"
    rest = plan.limit - _room(others, model) - model.weights
    return (
        f"{model.name} does not fit in the memory limit of {format_bytes(plan.limit)}: its weights "
        f"take {format_bytes(model.weights)}, {kv_use} {format_bytes(model.least_kv_bytes)} and "
        f"everything else {format_bytes(rest)}. {advice}"
    )


def _formats_that_fit(others: MemoryPlan, candidate: Candidate) -> Iterator[str]:
    for setting, formats in candidate.smaller_formats.items():
        for number_format in formats:
            size = candidate.in_format(setting, number_format)
            if _fits(others, size(candidate.modest_context)):
                yield f"--{setting.replace('_', '-')} {number_format}"
                break


def _is_capped_too_low(model: ModelNeeds) -> bool:
    return model.concurrency(model.least_kv_bytes) < 1


def _more_memory(plan: MemoryPlan, model: ModelNeeds) -> str:
    """The setting that would make room for the model as it is."""
    if _is_capped_too_low(model):
        if model.cache.num_gpu_blocks_override is not None:
            return f"--num-gpu-blocks-override {max(model.peak_blocks(model.context))}"
        return f"--kv-cache-memory-bytes {size_flag(model.sequence_bytes)}"
    others = tuple(other for other in plan.models if other.name != model.name)
    limits = range(1 << 60)
    least = bisect_left(
        limits, True, key=lambda limit: _fits(replace(plan, limit=limit, models=others), model)
    )
    return f"--memory-limit {size_flag(least)}"

"""The one resolution of settings: what is given, the model and the device make the final ones.

The backend's defaults come first, then the preset, then what the memory plan leaves of the context.
An engine resolves the models that it loads, and tells its client. `dry_run` does the same without
weights, for `ebbtide plan`, `ebbtide config` and whoever must know before an engine starts.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ebbtide.config.choices import Choice, derived, values_of, with_values
from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.scheduler import DEFAULT_STEP_SECONDS
from ebbtide.engine_core.base_loader import Loader
from ebbtide.engine_core.device_choice import choose_device
from ebbtide.engine_core.loader import loader_for, open_backend
from ebbtide.io.logs import without_notices
from ebbtide.memory.fitting import fit_models, smaller_token_budget
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.plan import MemoryPlan
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import locate_model


class Resolution(NamedTuple):
    plan: MemoryPlan  # the models come last in it
    settings: Sequence[EngineSettings]  # for each model
    choices: Sequence[dict[str, Choice]]  # those of its settings that were not given, and why


def resolve(
    loaders: Sequence[Loader], plan: MemoryPlan, host: HostMemory, *, interactive: bool
) -> Resolution:
    """For models that are to join `plan`. Raises SettingsError if they do not fit.

    An `interactive` engine has callers that come at any time, and each waits for its own tokens.
    """
    for loader in loaders:
        if loader.settings.scheduler.preset is not None:
            loader.apply_preset(plan)
        _make_steps_fit(loader, plan)
    return fit(loaders, plan, host, interactive=interactive)


def fit(
    loaders: Sequence[Loader], plan: MemoryPlan, host: HostMemory, *, interactive: bool
) -> Resolution:
    """The last part of `resolve`. It is done again when a trial run has changed the sizes."""
    num_present = len(plan.models)
    plan = fit_models(plan, [loader.candidate for loader in loaders], host)
    settings, choices = [], []
    for loader, needs in zip(loaders, plan.models[num_present:], strict=True):
        by_rule = _follow_plan(loader, needs) | _step_time(loader.settings, interactive)
        choices.append(by_rule | loader.choices)
        settings.append(with_values(loader.settings, values_of(choices[-1])))
    return Resolution(plan, settings, choices)


def is_crowded_out(
    loaders: Sequence[Loader], plan: MemoryPlan, removable: Sequence[str], host: HostMemory
) -> bool:
    """Whether they would fit, or get twice the context, without the `removable` models."""

    def context_in(plan: MemoryPlan) -> int:
        try:
            with without_notices():
                return (
                    fit_models(plan, [each.candidate for each in loaders], host).models[-1].context
                )
        except SettingsError:
            return 0

    others = tuple(model for model in plan.models if model.name not in removable)
    return context_in(replace(plan, models=others)) > 2 * context_in(plan)


def dry_run(models: Sequence[EngineSettings], with_weights: bool = False) -> Resolution:
    """As a server would resolve them here, from their configs alone.

    A limit above this machine's memory is taken as it is: the plan may be for another.
    `with_weights` checks the headers of the weights too.
    """
    host = HostLimits().memory()
    device = choose_device(models[0], models, only_plans=True)
    with closing(open_backend(models[0], device, only_plans=True)) as backend:
        loaders = [
            loader_for(backend, name, settings, locate_model(settings.model, with_weights))
            for name, settings in by_name(models).items()
        ]
        plan = backend.hardware.memory_plan(models[0].budget, host, serving=True)
        return resolve(loaders, plan, host, interactive=True)


def _make_steps_fit(loader: Loader, plan: MemoryPlan) -> None:
    """The scratch of a backend's default step must not keep a model from fitting."""
    scheduler, choice = loader.settings.scheduler, loader.choices.get("max_num_batched_tokens")
    if choice is None:
        return
    allowed = loader.backend.hardware.smaller_token_budgets
    budgets = [each for each in allowed if scheduler.max_num_seqs <= each < choice.value]
    if budgets and (budget := smaller_token_budget(plan, loader.candidate, budgets)):
        reason = "larger steps would leave the KV cache too little"
        loader.choose({"max_num_batched_tokens": derived(budget, reason)})


def _step_time(settings: EngineSettings, interactive: bool) -> dict[str, Choice]:
    scheduler = settings.scheduler
    if not scheduler.enable_chunked_prefill:
        for name in ("target_step_seconds", "long_prefill_token_threshold"):
            if getattr(scheduler, name):
                settings.notice(name, "without chunked prefill a step holds whole prompts")
    if scheduler.target_step_seconds is not None:
        return {}
    if scheduler.preset in ("throughput", "offline"):
        choice = Choice(0.0, "preset", "the largest steps make the most tokens a second")
    elif not interactive:
        return {}
    elif settings.was_set("max_num_batched_tokens") or not scheduler.enable_chunked_prefill:
        choice = derived(0.0, "the size of steps is given")
    else:
        choice = derived(DEFAULT_STEP_SECONDS, "so that a long prompt holds up nobody")
    return {"target_step_seconds": choice}


def _follow_plan(loader: Loader, needs: ModelNeeds) -> dict[str, Choice]:
    """For the settings whose default is a rule, and that no backend decides."""
    settings, whole_context = loader.settings, loader.candidate.context
    chosen = {}
    if settings.model.max_model_len is None:
        reason = "the model's whole context"
        if needs.context < whole_context:
            reason = f"as much of the model's context of {whole_context:,} as fits in memory"
        chosen["max_model_len"] = derived(needs.context, reason)
    if settings.scheduler.max_num_batched_tokens is None:
        reason = "without chunked prefill a step must hold a whole context"
        chosen["max_num_batched_tokens"] = derived(needs.token_budget, reason)
    if not settings.model.served_model_name:
        chosen["served_model_name"] = derived(settings.names, "the model's name as it was given")
    if settings.speculation.is_default and (speculation := loader.speculation):
        config = {"method": speculation.method, "num_speculative_tokens": speculation.max_draft}
        kind = "drafts by the model's own MTP head"
        if speculation.method == "ngram":
            kind = "n-gram drafts"
            config["prompt_lookup_min"] = speculation.shortest_ngram
            config["prompt_lookup_max"] = speculation.longest_ngram
        reason = f"{kind} need no second model, and shrink to nothing where they do not pay"
        chosen["speculative_config"] = derived(config | {"adaptive": speculation.adaptive}, reason)
    return chosen

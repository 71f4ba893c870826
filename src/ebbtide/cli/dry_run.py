"""Plans a server's models as `ebbtide serve` would, from their configs alone."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ebbtide.backends.cuda.discovery import NoGpuError
from ebbtide.config.choices import Choice
from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.layers import ServeSettings
from ebbtide.engine.loader import Builder
from ebbtide.memory.fitting import fit_models, limit_in_bytes, raise_default_limit
from ebbtide.memory.gpu_plan import GpuPlan
from ebbtide.memory.plan import MemoryPlan
from ebbtide.platform.system import HostLimits
from ebbtide.weights.files import locate_model


class DryRun(NamedTuple):
    """With replicas, it is that of each."""

    plan: MemoryPlan
    choices: Sequence[Mapping[str, Choice]]  # for each model
    replicas_here: int | None  # on a machine like this one


def dry_run(served: ServeSettings) -> DryRun:
    models, replicas_here = served.models, None
    if served.cluster.most_replicas > 1:
        from ebbtide.cluster.shares import Share, cluster_nodes

        share = Share.of(served.cluster, models[0], cluster_nodes())
        models, replicas_here = tuple(map(share.applied_to, models)), share.per_node
    budget, host = models[0].budget, HostLimits().memory()
    with closing(_builder(models[0])) as builder:
        located = {
            name: (settings, locate_model(settings.model, with_weights=False))
            for name, settings in by_name(models).items()
        }
        loaders = builder.loaders(located)
        candidates = [loader.candidate for loader in loaders]
        plan: MemoryPlan
        if (gpu := builder.backend.gpu) is not None:
            empty = GpuPlan.empty(budget, gpu, host, serving=True, ranks=builder.ranks)
            plan = fit_models(empty, candidates).fitted_to_host()
        else:
            # A limit above this machine's memory is taken as it is: the plan may be for another.
            limit, num_threads = limit_in_bytes(budget.limit, host), builder.backend.num_threads
            plan = MemoryPlan(
                limit,
                serving=True,
                elastic=budget.elastic_kv,
                num_threads=num_threads,
                ranks=builder.ranks,
            )
            if budget.limit is None:
                plan = raise_default_limit(plan, candidates, host)
            plan = fit_models(plan, candidates)
        choices = [each.choices(needs) for each, needs in zip(loaders, plan.models, strict=True)]
    return DryRun(plan, choices, replicas_here)


def _builder(settings: EngineSettings) -> Builder:
    builder = partial(Builder, settings.cpu, parallel=settings.parallel, only_plans=True)
    try:
        return builder(settings.device.device)
    except NoGpuError as lack:
        if isinstance(settings.budget.limit, int):
            return builder(settings.budget.limit)
        raise NoGpuError(
            f"{lack} To plan for a GPU elsewhere, give a size: --memory-limit 72GiB."
        ) from None

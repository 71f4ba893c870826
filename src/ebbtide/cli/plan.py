"""`ebbtide plan`: prints the memory plan that `ebbtide serve` would log, from the config alone."""

import argparse
from contextlib import closing
from typing import TYPE_CHECKING

from ebbtide.config.arguments import add_serve_arguments, read_serve_settings

if TYPE_CHECKING:
    from ebbtide.config.engine import EngineSettings
    from ebbtide.engine.builder import Builder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ebbtide.config.engine import by_name
    from ebbtide.memory.fitting import fit_models, limit_in_bytes, raise_default_limit
    from ebbtide.memory.gpu_plan import GpuPlan
    from ebbtide.memory.plan import Plan
    from ebbtide.memory.system import HostLimits
    from ebbtide.weights.files import locate_model

    served = read_serve_settings(args)
    models = served.models
    if served.cluster.most_replicas > 1:
        from ebbtide.cluster.shares import Share, cluster_nodes

        share = Share.of(served.cluster, models[0], cluster_nodes())
        models = tuple(map(share.applied_to, models))
        print(f"For each replica, with {share.per_node} on a machine like this one.")
    budget, host = models[0].budget, HostLimits().memory()
    with closing(_builder(models[0])) as builder:
        located = {
            name: (settings, locate_model(settings.model, with_weights=False))
            for name, settings in by_name(models).items()
        }
        candidates = [blueprint.candidate for blueprint in builder.blueprints(located)]
        plan: Plan
        if (gpu := builder.backend.gpu) is not None:
            empty = GpuPlan.empty(budget, gpu, host, serving=True)
            plan = fit_models(empty, candidates).fitted_to_host()
        else:
            # A limit above this machine's memory is taken as it is: the plan may be for another.
            limit, num_threads = limit_in_bytes(budget.limit, host), builder.backend.num_threads
            plan = Plan(limit, serving=True, elastic=budget.elastic_kv, num_threads=num_threads)
            if budget.limit is None:
                plan = raise_default_limit(plan, candidates, host)
            plan = fit_models(plan, candidates)
    print(*plan.table(), *plan.cache_sizes(), sep="\n")
    return 0


def _builder(settings: "EngineSettings") -> "Builder":
    from ebbtide.backends.cuda.discovery import NoGpuError
    from ebbtide.engine.builder import Builder

    try:
        return Builder(settings.cpu, settings.device.device)
    except NoGpuError as lack:
        if isinstance(settings.budget.limit, int):
            return Builder(settings.cpu, settings.budget.limit)
        raise NoGpuError(
            f"{lack} To plan for a GPU elsewhere, give a size: --memory-limit 72GiB."
        ) from None

"""Settings of replicas: whole copies of the models, each with its own engine, on a Ray cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ebbtide.config.declare import setting
from ebbtide.config.parsing.values import parse_int, parse_json_object
from ebbtide.types.errors import SettingsError

MAX_REPLICAS = 1024
MAX_REPLICAS_PER_NODE = 100  # Ray Serve's limit


def _parse_autoscaling(given: Any) -> dict[str, Any]:
    config = parse_json_object(given)
    try:
        config["max_replicas"] = parse_int(config["max_replicas"])
    except (KeyError, ValueError):
        raise ValueError("must have a whole number as its max_replicas") from None
    return config


NOT_WITH_REPLICAS = "--models-dir and --cached-models need one engine. Name the replicas' models."


@dataclass(frozen=True)
class ClusterSettings:
    data_parallel_size: int = setting(
        1,
        "Replicas, each with all the models, on Ray. Above 1 it needs the `cluster` extra.",
        aliases=("-dp",),
        minimum=1,
        maximum=MAX_REPLICAS,
    )
    data_parallel_size_local: int | None = setting(
        None,
        "Most replicas on one node, which share its cores and its memory limit in equal parts. "
        "By default, what spreads them evenly over the cluster's nodes.",
        aliases=("-dpl",),
        minimum=1,
        maximum=MAX_REPLICAS_PER_NODE,
    )
    ray_address: str | None = setting(
        None,
        "The Ray cluster to run on: its head's `HOST:PORT`, `auto` for the one that this machine "
        "is in, or `local` for a private one. By default $RAY_ADDRESS, else `auto` if there is "
        "one, else `local`.",
    )
    routing_policy: Literal["prefix", "round-robin"] = setting(
        "prefix",
        "How a request finds its replica. `prefix` prefers the one that has seen the start of its "
        "prompt, unless that one is overloaded.",
    )
    autoscaling_config: Mapping[str, Any] | None = setting(
        None,
        "Lets the number of replicas follow the load, from data_parallel_size up to its key "
        "`max_replicas`. It takes the keys of Ray Serve's setting of this name.",
        parse=_parse_autoscaling,
    )

    def __post_init__(self) -> None:
        if not self.data_parallel_size <= self.most_replicas <= MAX_REPLICAS:
            raise SettingsError(
                f"autoscaling_config's max_replicas is {self.most_replicas:,}; it must be from "
                f"data_parallel_size ({self.data_parallel_size:,}) to {MAX_REPLICAS:,}."
            )

    @property
    def most_replicas(self) -> int:
        if self.autoscaling_config is None:
            return self.data_parallel_size
        return int(self.autoscaling_config["max_replicas"])

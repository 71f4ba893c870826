"""Everything that one model's engine is built from: the settings groups, put together."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from ebbtide.config.cluster import ClusterSettings
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.device import DeviceSettings
from ebbtide.config.lora import LoraSettings
from ebbtide.config.memory import BudgetSettings, CacheSettings
from ebbtide.config.model import MMPROJ_OFF, ModelSettings
from ebbtide.config.multimodal import MultimodalSettings
from ebbtide.config.parallel import ParallelSettings
from ebbtide.config.parsing import checking
from ebbtide.config.parsing.checking import Given, settings_of
from ebbtide.config.profile import ProfileSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.config.server import ServerSettings
from ebbtide.config.speculation import SpeculationSettings
from ebbtide.config.text import TextSettings
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB

MODEL_GROUPS = (
    ModelSettings,
    TextSettings,
    SchedulerSettings,
    CacheSettings,
    SpeculationSettings,
    LoraSettings,
    MultimodalSettings,
)
# One value for all the models of a process.
PROCESS_GROUPS = (DeviceSettings, CpuSettings, ParallelSettings, BudgetSettings, ProfileSettings)
ENGINE_GROUPS = (*MODEL_GROUPS, *PROCESS_GROUPS)
SERVER_GROUPS = (ServerSettings, ClusterSettings)
ALL_GROUPS = (*ENGINE_GROUPS, *SERVER_GROUPS)

# What drives a terminal, ends a line, or reverses the text after it.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class EngineSettings:
    model: ModelSettings
    text: TextSettings = dataclasses.field(default_factory=TextSettings)
    scheduler: SchedulerSettings = dataclasses.field(default_factory=SchedulerSettings)
    cache: CacheSettings = dataclasses.field(default_factory=CacheSettings)
    device: DeviceSettings = dataclasses.field(default_factory=DeviceSettings)
    cpu: CpuSettings = dataclasses.field(default_factory=CpuSettings)
    parallel: ParallelSettings = dataclasses.field(default_factory=ParallelSettings)
    budget: BudgetSettings = dataclasses.field(default_factory=BudgetSettings)
    profile: ProfileSettings = dataclasses.field(default_factory=ProfileSettings)
    speculation: SpeculationSettings = dataclasses.field(default_factory=SpeculationSettings)
    lora: LoraSettings = dataclasses.field(default_factory=LoraSettings)
    multimodal: MultimodalSettings = dataclasses.field(default_factory=MultimodalSettings)
    stream_interval: int | None = None  # a preset's choice for this model, in place of the server's
    # Where the user set each setting, the server's too: "command line", "serve.yaml, line 3", ...
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    # Those that were set for all of a server's several models, and not for this one in particular.
    shared: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def from_keywords(cls, /, model: Any = None, **keywords: Any) -> Self:
        """Takes the keywords of `LLM()`. None stands for a setting's default."""
        return cls.from_given(checking.from_keywords({"model": model, **keywords}))

    @classmethod
    def from_given(cls, given: Mapping[str, Given]) -> Self:
        """For an engine without a server: the server's settings get a notice."""
        checked = checking.check(given, ALL_GROUPS)
        if (replicas := checked.values.get("data_parallel_size", 1)) > 1:
            item = given["data_parallel_size"]
            raise item.error(
                f"{item.spell('data_parallel_size')} {replicas} is not supported here, where there "
                "is one engine. `ebbtide serve` and `ebbtide run-batch` run replicas."
            )
        for name in settings_of(*SERVER_GROUPS):
            if _asks_for_something(checked, name) and name != "data_parallel_size":
                checking.notice(given[name].spell(name), "it is a setting of `ebbtide serve`")
        return cls.from_checked(checked)

    @classmethod
    def from_checked(cls, checked: checking.Checked) -> Self:
        if not checked.values.get("model"):
            raise SettingsError(
                "no model given. Name a folder or a hub id, such as "
                "HuggingFaceTB/SmolLM2-360M-Instruct"
            )
        if checked.values.get("preemption_mode") != "swap":
            name = "swap_space"
            if _asks_for_something(checked, name) and checked.values[name]:
                spelling = Given(None, checked.sources[name]).spell(name)
                checking.notice(spelling, "nothing is swapped unless preemption_mode is swap")
        cache = checked.build(CacheSettings)
        for name in ("prefix_cache_dir", "prefix_cache_disk_space"):
            if _asks_for_something(checked, name) and checked.values[name] and not cache.disk_bytes:
                spelling = Given(None, checked.sources[name]).spell(name)
                checking.notice(spelling, "prefix caching is off, or has no disk space")
        lora = checked.build(LoraSettings)
        lora.notice_unused()
        model, multimodal = checked.build(ModelSettings), checked.build(MultimodalSettings)
        if not multimodal.takes_images:  # so that no tower is downloaded or built
            model = dataclasses.replace(model, mmproj=MMPROJ_OFF)
        return cls(
            model=model,
            text=checked.build(TextSettings),
            scheduler=checked.build(SchedulerSettings),
            cache=cache,
            speculation=checked.build(SpeculationSettings),
            lora=lora,
            multimodal=multimodal,
            device=checked.build(DeviceSettings),
            cpu=checked.build(CpuSettings),
            parallel=checked.build(ParallelSettings),
            budget=checked.build(BudgetSettings),
            profile=checked.build(ProfileSettings),
            sources=dict(checked.sources),
        )

    def for_another_model(
        self, keywords: Mapping[str, Any], inherited: Mapping[str, Given] | None = None
    ) -> Self:
        """For a model that joins this one's process. Its own keys go before the `inherited`."""
        given = checking.from_keywords(keywords)
        refuse_process_settings(given)
        added = self.from_given({**(inherited or {}), **given})
        of_process = settings_of(*PROCESS_GROUPS, *SERVER_GROUPS)
        sources = {name: source for name, source in self.sources.items() if name in of_process}
        return dataclasses.replace(
            added,
            device=self.device,
            cpu=self.cpu,
            parallel=self.parallel,
            budget=self.budget,
            profile=self.profile,
            sources={**sources, **added.sources},
            shared=frozenset((inherited or {}).keys() - given.keys()),
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which requests pick the model."""
        return tuple(dict.fromkeys(self.model.served_model_name)) or (self.model.model,)

    @property
    def swap_bytes(self) -> int:
        swaps = self.scheduler.preemption_mode == "swap"
        return int(self.cache.swap_space * GIB) if swaps else 0

    def was_set(self, name: str) -> bool:
        """Whether the user gave this setting a value, even one that equals its default."""
        if name not in settings_of(*ENGINE_GROUPS):
            raise KeyError(name)
        return name in self.sources

    def notice(self, name: str, reason: str) -> None:
        """Tells the user that a setting changes nothing, in the spelling that they used."""
        checking.notice(Given(None, self.sources.get(name, checking.KEYWORD)).spell(name), reason)

    def notice_no_profile(self) -> None:
        """For a command that has no way to start one."""
        for name in settings_of(ProfileSettings):
            if getattr(self.profile, name):
                self.notice(name, "this command records no profile")

    def public(self) -> dict[str, Any]:
        """Every setting but the secret ones, by name, for logs and saved results."""
        of_model = (self.model, self.text, self.scheduler, self.cache, self.speculation, self.lora)
        of_process = (self.device, self.cpu, self.parallel, self.budget, self.profile)
        groups = (*of_model, self.multimodal, *of_process)
        values = {name: value for group in groups for name, value in public_values(group).items()}
        return values | ({"stream_interval": self.stream_interval} if self.stream_interval else {})


def _asks_for_something(checked: checking.Checked, name: str) -> bool:
    """A file that `ebbtide config` wrote states every default, and none of those needs a notice."""
    if name not in checked.values:
        return False
    is_from_file = checked.sources[name] not in (checking.COMMAND_LINE, checking.KEYWORD)
    return not (is_from_file and checked.values[name] == settings_of(*ALL_GROUPS)[name].default)


def by_name(models: Iterable[EngineSettings]) -> dict[str, EngineSettings]:
    """Each model under its first name. Raises SettingsError for a name that cannot be used."""
    named = {}
    taken: set[str] = set()
    for settings in models:
        if unprintable := next(filter(_CONTROL_CHARACTER.search, settings.names), None):
            raise SettingsError(
                f"the model name {unprintable[:200]!r} has a control character, which would reach "
                "metrics and terminals. Give a served-model-name without one."
            )
        if clashes := taken.intersection(settings.names):
            raise SettingsError(
                f"two models would be served as {min(clashes)!r}. Give each its own "
                "served-model-name: under `models:` in a config file, or with the added model."
            )
        taken.update(settings.names)
        for module in settings.lora.modules:
            if module.name in taken:
                raise SettingsError(
                    f"the adapter {module.name!r} has the name of a model or of another adapter. "
                    "Rename it, or give lora-modules to one model under `models:` in a config file."
                )
            taken.add(module.name)
        named[settings.names[0]] = settings
    return named


def public_values(group: Any) -> dict[str, Any]:
    """The values of one settings group, without the secret ones."""
    return {
        name: getattr(group, name)
        for name, setting in settings_of(type(group)).items()
        if not setting.secret
    }


def refuse_process_settings(given: Mapping[str, Given]) -> None:
    """Checks that what was given for one model among several can differ from model to model."""
    for name, item in given.items():
        if name in settings_of(*PROCESS_GROUPS, *SERVER_GROUPS):
            raise item.error(
                f"{item.spell(name)} holds for all the models of a server and cannot be set for "
                "one. Give it as a flag, or at the top level of the config file."
            )

"""What becomes of the settings that are meant for a model that generates, if this one pools."""

from ebbtide.config.choices import Choice, groups_of
from ebbtide.config.engine import EngineSettings
from ebbtide.config.lora import LoraSettings
from ebbtide.config.memory import CacheSettings
from ebbtide.config.multimodal import MultimodalSettings
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.speculation import SpeculationSettings
from ebbtide.types.errors import SettingsError

# Leaving these out would give other answers than were asked for.
_REFUSED = frozenset(("enable_lora", "lora_modules"))
_WITHOUT_EFFECT = frozenset(
    (
        *settings_of(CacheSettings, SpeculationSettings, LoraSettings, MultimodalSettings).keys()
        - {"unload_after_idle"},
        *("kv_cache_dtype", "generation_config", "override_generation_config"),
        *("enable_auto_tool_choice", "exclude_tools_when_tool_choice_none", "tool_call_parser"),
        *("reasoning_parser", "structured_outputs_config", "guided_decoding_backend"),
        *("max_logprobs", "long_prefill_token_threshold", "enable_chunked_prefill"),
        *("preemption_mode", "num_lookahead_slots", "num_scheduler_steps"),
        "multi_step_stream_outputs",
    )
)
# Given for all of a server's models, these are the chat models'. They would change a score.
_OWN_ONLY = frozenset(("chat_template", "default_chat_template_kwargs"))


def set_aside(settings: EngineSettings, name: str) -> dict[str, Choice]:
    """Returns their defaults. One that was given for this very model gets a notice or an error."""
    choices = {}
    for _, group in groups_of(settings):
        for key, setting in settings_of(type(group)).items():
            is_shared = key in settings.shared
            applies = key not in _WITHOUT_EFFECT and not (is_shared and key in _OWN_ONLY)
            if applies or getattr(group, key) == setting.default:
                continue
            if key in _REFUSED and not is_shared:
                raise SettingsError(
                    f"{flag_of(key)} is not supported for {name}, which is a pooling model. Merge "
                    "the adapter into it."
                )
            if not is_shared:
                settings.notice(key, f"{name} is a pooling model")
            choices[key] = Choice(setting.default, "derived", "it is a pooling model", True)
    if settings.parallel.tensor_parallel_size > 1:
        settings.notice(
            "tensor_parallel_size", f"{name} is a pooling model, which rank 0 runs whole"
        )
    return choices

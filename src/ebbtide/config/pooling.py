"""What `--pooler-config` may say, under vLLM's names."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from ebbtide.types.errors import SettingsError
from ebbtide.types.pooling import PoolingTask

# Older releases of vLLM had a key for each kind of model.
_OLDER_KEYS = dict.fromkeys(("normalize", "softmax", "activation"), "use_activation")


class PoolerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """None leaves a choice to the checkpoint."""

    task: PoolingTask | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN", "ALL"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    tok_pooling_type: Literal["ALL"] | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    # A classifier's logit l becomes (l - logit_mean) / logit_sigma.
    logit_mean: float | None = None
    logit_sigma: float | None = None
    enable_chunked_processing: bool = False


def read_pooler_config(given: Mapping[str, Any] | None) -> PoolerConfig:
    """Raises SettingsError."""
    values = {}
    for key, value in (given or {}).items():
        if value is not None:
            is_type = str(key).endswith("pooling_type") and isinstance(value, str)
            values[_OLDER_KEYS.get(key, key)] = value.upper() if is_type else value
    try:
        config = msgspec.convert(values, PoolerConfig, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(PoolerConfig.__struct_fields__[:-1])
        raise SettingsError(f"pooler_config: {str(error)[:200]}. It takes {keys}.") from None
    if config.enable_chunked_processing:
        raise SettingsError(
            "pooler_config: enable_chunked_processing is not supported. Split long texts, or "
            "pass truncate_prompt_tokens."
        )
    if config.pooling_type and (config.seq_pooling_type or config.tok_pooling_type):
        raise SettingsError("pooler_config: give pooling_type, or the other two types, not both.")
    if config.dimensions is not None and config.dimensions < 1:
        raise SettingsError(f"pooler_config: dimensions is {config.dimensions}; the least is 1.")
    if config.logit_sigma == 0:
        raise SettingsError("pooler_config: logit_sigma is 0, and logits are divided by it.")
    return config

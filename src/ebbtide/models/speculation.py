"""Makes a model that suits the way in which it will be drafted for."""

import logging

from ebbtide.config.engine import EngineSettings
from ebbtide.config.speculation import Speculation
from ebbtide.models.build import build_model, read_spec
from ebbtide.ops import Model
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights.files import ModelFiles

logger = logging.getLogger(__name__)


def build_for_drafts(
    files: ModelFiles, settings: EngineSettings
) -> tuple[Model, Speculation | None]:
    """Also returns what the settings come to, which depends on whether it has an MTP head."""
    with_head = settings.speculation.chosen(has_mtp_head=True)
    without = settings.speculation.chosen()
    if _is_mtp(without):
        model = build_model(files, settings.model, mtp=True)
        if not model.mtp_ops:
            raise SettingsError(
                f"speculative config: method mtp needs a multi-token prediction head, and "
                f"{files.name} has none that can draft. Use method ngram, or leave it out."
            )
    elif _is_mtp(with_head):
        model = _with_head_if_it_loads(files, settings)
    else:
        model = build_model(files, settings.model)
    speculation = with_head if model.mtp_ops else without
    return model.with_max_drafts(speculation.max_draft if speculation else 0), speculation


def _is_mtp(speculation: Speculation | None) -> bool:
    return speculation is not None and speculation.method == "mtp"


def _with_head_if_it_loads(files: ModelFiles, settings: EngineSettings) -> Model:
    """Nobody asked for the head, so a fault in it is no reason to refuse the model."""
    head = read_spec(files, settings.model)[0].mtp
    # Qwen3-Next's config does not tell of its head, so the tensors decide if they are at hand.
    if head is None or not (files.weight_files or head.num_in_config):
        return build_model(files, settings.model)
    try:
        return build_model(files, settings.model, mtp=True)
    except ModelLoadError as error:
        model = build_model(files, settings.model)
        logger.warning("Drafting with n-grams, since the MTP head cannot be used: %s", error)
        return model

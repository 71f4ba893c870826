"""What `--device` comes to for given models. `auto` takes a GPU only if it can run them."""

from collections.abc import Sequence
from contextlib import closing

from ebbtide.backends.device import Device
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.loader import loader_for, open_backend
from ebbtide.io.logs import without_notices
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.weights.files import locate_model


def choose_device(
    process: EngineSettings, models: Sequence[EngineSettings], *, only_plans: bool = False
) -> Device:
    name, limit = process.device.device, process.budget.limit
    device = Device.to_plan_for(name, limit) if only_plans else Device.find(name)
    if name != "auto":
        return device

    def refusal(gpu: Device) -> str | None:
        """A model that the CPU refuses too, or a flag at fault, is left to the real load."""
        for settings in models:
            error = _sizing_error(gpu, settings)
            if isinstance(error, ModelLoadError) and not _sizing_error(Device.cpu(), settings):
                return str(error).removesuffix(" Use --device cpu.")
        return None

    return device.checked(refusal)


def _sizing_error(device: Device, settings: EngineSettings) -> EbbtideError | None:
    try:
        with without_notices(), closing(open_backend(settings, device, only_plans=True)) as backend:
            files = locate_model(settings.model, with_weights=False)
            loader_for(backend, settings.names[0], settings, files).sized()
    except EbbtideError as error:
        return error
    return None

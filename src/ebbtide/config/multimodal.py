"""Settings of images in prompts: how many, how they are resized, and where they may come from."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from ebbtide.config.declare import setting
from ebbtide.config.parsing.checking import flag_of, notice, settings_of
from ebbtide.config.parsing.values import (
    as_items,
    parse_bool,
    parse_float,
    parse_int,
    parse_json_object,
    parse_text,
)
from ebbtide.types.colors import WHITE, Color
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB

Value = TypeVar("Value")

DEFAULT_IMAGES_PER_PROMPT = 999
_MODALITIES = ("image", "video", "audio")
_DOMAIN = re.compile(r"[\w.-]+|[0-9a-f]*:[0-9a-f.]*:[0-9a-f:.]*", re.ASCII)  # or an IPv6 address


def _parse_limits(value: Any) -> dict[str, int]:
    """Takes `{"image": 4}`, `{"image": {"count": 4}}` and the older `image=4,video=0`."""
    if isinstance(value, str) and "=" in value and "{" not in value:
        value = dict(pair.strip().partition("=")[::2] for pair in value.split(","))
    limits = {}
    for modality, limit in parse_json_object(value).items():
        if modality not in _MODALITIES:
            raise ValueError(f"must have no keys but {', '.join(_MODALITIES)}")
        # Its other keys size the inputs with which vLLM measures its memory.
        count = limit.get("count") if isinstance(limit, dict) else limit
        if count is not None:
            limits[modality] = parse_int(count)
    if min(limits.values(), default=0) < 0:
        raise ValueError("must have counts of 0 or more")
    return limits


def background_in(media_io_kwargs: Mapping[str, Any], default: Color = WHITE) -> Color:
    """What shows through transparent pixels. Raises ValueError as a setting's parser does."""
    options = media_io_kwargs.get("image") or {}
    if not isinstance(options, Mapping) or options.keys() - {"rgba_background_color"}:
        raise ValueError("must have nothing under image but rgba_background_color")
    color = options.get("rgba_background_color", default)
    is_three = isinstance(color, list | tuple) and len(color) == 3
    if not (is_three and all(type(part) is int and 0 <= part <= 255 for part in color)):
        raise ValueError("must have three numbers from 0 to 255 as rgba_background_color")
    return color[0], color[1], color[2]


def _parse_media_io(value: Any) -> dict[str, Any]:
    given = parse_json_object(value)
    background_in(given)
    return given


def _parse_domains(value: Any) -> tuple[str, ...]:
    domains = tuple(parse_text(item).lower().strip("[]") for item in as_items(value))
    if not all(map(_DOMAIN.fullmatch, domains)):
        raise ValueError("must be whole host names in ASCII, with no scheme, port or wildcard")
    return domains


@dataclass(frozen=True)
class MultimodalSettings:
    language_model_only: bool = setting(False, "Take no images, even if the model could.")
    limit_mm_per_prompt: Mapping[str, Any] | None = setting(
        None,
        f'Most images in one prompt, as JSON: `{{"image": 8}}`. Default: '
        f"{DEFAULT_IMAGES_PER_PROMPT}.",
        parse=_parse_limits,
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None,
        'How images are resized, as JSON: `{"max_pixels": 1048576}`. A request\'s own override it.',
    )
    media_io_kwargs: Mapping[str, Any] | None = setting(
        None,
        'The colour behind transparent pixels: `{"image": {"rgba_background_color": [0, 0, 0]}}`. '
        "Default: white.",
        parse=_parse_media_io,
    )
    mm_processor_cache_gb: float = setting(
        4.0,
        "Most GiB of encoded images kept for later requests, within the memory limit.",
        minimum=0,
        maximum=2**20,
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Hosts from which images may be downloaded. Default: none.", parse=_parse_domains
    )
    allowed_local_media_path: str | None = setting(
        None, "Folder whose images a request may name with a `file://` URL."
    )

    @property
    def most_images(self) -> int:
        """In one prompt."""
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get("image", DEFAULT_IMAGES_PER_PROMPT)

    @property
    def takes_images(self) -> bool:
        return self.most_images > 0

    def notice_unused(self, has_images: bool) -> None:
        """`has_images` says whether the model will take any."""
        reason = "audio and video are not supported"
        for modality in _MODALITIES[1:]:
            if (self.limit_mm_per_prompt or {}).get(modality):
                notice(f"{flag_of('limit_mm_per_prompt')}.{modality}", reason)
            if (self.media_io_kwargs or {}).get(modality):
                notice(f"{flag_of('media_io_kwargs')}.{modality}", reason)
        if has_images or not self.takes_images:
            return
        for name, declared in settings_of(MultimodalSettings).items():
            if getattr(self, name) != declared.default:
                notice(flag_of(name), "the model takes no images")


class MediaLimits(NamedTuple):
    """vLLM has these as environment variables alone."""

    most_pixels: int  # of one image, before it is resized
    most_file_bytes: int
    most_request_bytes: int  # of all the images that one request downloads
    download_seconds: float  # for all of those together
    follows_redirects: bool

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            _variable("VLLM_MAX_IMAGE_PIXELS", parse_int, 2**28),  # phones go up to 200 million
            _variable("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", parse_int, 256) * MIB,
            _variable("VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB", parse_int, 256) * MIB,
            _variable("VLLM_IMAGE_FETCH_TIMEOUT", parse_float, 30.0),
            _variable("VLLM_MEDIA_URL_ALLOW_REDIRECTS", parse_bool, True),
        )


def _variable(name: str, parse: Callable[[str], Value], default: Value) -> Value:
    if not (text := os.environ.get(name, "").strip()):
        return default
    try:
        value = parse(text)
    except ValueError as error:
        raise SettingsError(f"{name} is {text[:80]!r}; it {error}.") from None
    if isinstance(value, int | float) and not isinstance(value, bool) and value <= 0:
        raise SettingsError(f"{name} is {text[:80]!r}; it must be above 0.")
    return value

"""Each family's way from an image's size to its tiles, and the text that stands around them.

The arithmetic is that of transformers' processors, to the last rounding, since it decides the
prompt's tokens. Pixels are touched only in `decoding`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from ebbtide.types.checks import shown
from ebbtide.types.images import Resize
from ebbtide.types.vision import VisionConfig
from ebbtide.weights.json_files import Fields

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_MOST_PIXELS = 2**40
# They concern video, or how transformers does the work, and change no image's tokens.
_WITHOUT_EFFECT = frozenset(
    {
        *("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "videos_kwargs"),
        *("audio_kwargs", "use_fast", "device", "backend"),
    }
)


class Tiling(NamedTuple):
    resizes: tuple[Resize, ...]
    texts: tuple[str, ...]  # before each tile's tokens, and after the last one's


class ImageProcessor(ABC):
    """Construction raises ModelLoadError for a setting that is wrong."""

    # The defaults of special tokens, by their names in tokenizer_config.json.
    default_tokens: ClassVar[Mapping[str, str]]
    default_resample: ClassVar[int]
    options: ClassVar[tuple[str, ...]]  # what `mm_processor_kwargs` may set, besides `resample`

    def __init__(self, config: VisionConfig, fields: Fields, named: Mapping[str, str]) -> None:
        self.config = config
        self.resample = fields.integer("resample", 0, 5, self.default_resample)
        self._tokens = {name: named.get(name, text) for name, text in self.default_tokens.items()}
        self._read(fields)

    @property
    def image_token(self) -> str:
        """What a tile's tokens are."""
        return self._tokens["image_token"]

    @property
    def placeholder(self) -> str:
        """What a template or a caller writes for one image."""
        return self.image_token

    @property
    def around_placeholder(self) -> tuple[str, str]:
        """What the family's own template writes beside it."""
        return "", ""

    @property
    def most_tile_tokens(self) -> int:
        side = self._tile_side // self.config.pixels_per_token
        return side * side

    @property
    def _tile_side(self) -> int:
        assert self.config.tile_size is not None
        return self.config.tile_size

    @abstractmethod
    def layout(self, width: int, height: int) -> Tiling: ...

    @abstractmethod
    def _read(self, fields: Fields) -> None: ...


class _Idefics3(ImageProcessor):
    """Square crops, row by row, and then the whole image as one more."""

    default_tokens: ClassVar = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }
    default_resample = _LANCZOS
    options = ("size", "do_resize", "do_image_splitting")
    _LONGEST = 4096

    def _read(self, fields: Fields) -> None:
        self._splits = fields.boolean("do_image_splitting", True)
        self._longest = None
        if fields.boolean("do_resize", True):
            self._longest = fields.part("size").integer("longest_edge", 1, 2**16, 4 * 364)

    def layout(self, width: int, height: int) -> Tiling:
        side, fake = self._tile_side, self._tokens["fake_image_token"]
        before_whole = fake + self._tokens["global_image_token"]
        box = (0, 0, width, height)
        width, height = self._first_size(width, height)
        first, whole = Resize(width, height, box, (0, 0)), Resize(side, side)
        rows, columns = self._grid(width, height) if self._splits else (1, 1)
        if rows * columns == 1:
            return Tiling((first, whole), (before_whole, fake))
        texts = [
            ("\n" if row and not column else "") + f"{fake}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        crops = Resize(columns * side, rows * side, grid=(rows, columns))
        return Tiling((first, crops, whole), (*texts, f"\n\n{before_whole}", fake))

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        if self._longest is None:
            return width, height
        is_wide = width >= height
        width, height = _with_longer_side(width, height, self._longest)
        width, height = (width, height + height % 2) if is_wide else (width + width % 2, height)
        width, height = max(width, 1), max(height, 1)
        if max(width, height) > self._LONGEST:
            width, height = _with_longer_side(width, height, self._LONGEST)
        return max(width, 1), max(height, 1)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        side = self._tile_side
        width, height = _with_longer_side(width, height, -(-max(width, height) // side) * side)
        return max(-(-height // side), 1), max(-(-width // side), 1)


class _Qwen3Vl(ImageProcessor):
    """One tile, of about the image's own size if that lies between two areas."""

    default_tokens: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
    }
    default_resample = _BICUBIC
    options = ("size", "min_pixels", "max_pixels")

    @property
    def around_placeholder(self) -> tuple[str, str]:
        return self._tokens["vision_bos_token"], self._tokens["vision_eos_token"]

    @property
    def most_tile_tokens(self) -> int:
        return max(self._most // self.config.pixels_per_token**2, 1)

    def _read(self, fields: Fields) -> None:
        size = fields.part("size")
        least = size.integer("shortest_edge", 1, _MOST_PIXELS, 56 * 56)
        most = size.integer("longest_edge", 1, _MOST_PIXELS, 28 * 28 * 1280)
        self._least = fields.integer("min_pixels", 1, _MOST_PIXELS, least)
        self._most = fields.integer("max_pixels", 1, _MOST_PIXELS, most)

    def layout(self, width: int, height: int) -> Tiling:
        unit, area = self.config.pixels_per_token, height * width
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self._most:
            shrink = math.sqrt(area / self._most)
            rows, columns = (max(math.floor(side / shrink / unit), 1) for side in (height, width))
        elif rows * columns * unit**2 < self._least:
            growth = math.sqrt(self._least / area)
            rows, columns = (math.ceil(side * growth / unit) for side in (height, width))
        return Tiling((Resize(columns * unit, rows * unit, (0, 0, width, height)),), ("", ""))


class _Gemma3(ImageProcessor):
    """One square tile. With pan and scan, a long image gets crops as well."""

    default_tokens: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    default_resample = _BILINEAR
    options = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    @property
    def placeholder(self) -> str:
        return self._tokens["boi_token"]

    def _read(self, fields: Fields) -> None:
        self._pans = fields.boolean("do_pan_and_scan", False)
        self._least_crop = fields.integer("pan_and_scan_min_crop_size", 1, 2**16, 256)
        self._most_crops = fields.integer("pan_and_scan_max_num_crops", 1, 64, 4)
        self._least_ratio = fields.number("pan_and_scan_min_ratio_to_activate", 0, 2**16, 1.2)

    def layout(self, width: int, height: int) -> Tiling:
        side = self._tile_side
        before, after = f"\n\n{self._tokens['boi_token']}", f"{self._tokens['eoi_token']}\n\n"
        spans = self._crop_spans(max(width, height), min(width, height))
        crops = [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]
        resizes = tuple(Resize(side, side, box) for box in ((0, 0, width, height), *crops))
        if not crops:
            return Tiling(resizes, (before, after))
        # These are the words that the model was trained with.
        first = f"Here is the original image {before}"
        second = f"{after} and here are some crops to help you see better {before}"
        return Tiling(resizes, (first, second, *[f"{after} {before}"] * (len(crops) - 1), after))

    def _crop_spans(self, longer: int, shorter: int) -> list[tuple[int, int]]:
        if not self._pans or longer / shorter < self._least_ratio:
            return []
        count = min(math.floor(longer / shorter + 0.5), longer // self._least_crop)
        count = min(max(count, 2), self._most_crops)
        length = -(-longer // count)
        if min(length, shorter) < self._least_crop:
            return []
        return [(start, min(start + length, longer)) for start in range(0, longer, length)]


class _Gemma4(ImageProcessor):
    """One tile of the image's shape, as large as a number of tokens allows."""

    default_tokens: ClassVar = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
    }
    default_resample = _BICUBIC
    options = ("max_soft_tokens",)
    _BUDGETS = (70, 140, 280, 560, 1120)

    @property
    def most_tile_tokens(self) -> int:
        return self._budget

    def _read(self, fields: Fields) -> None:
        if fields.get("max_soft_tokens", 280) not in self._BUDGETS:
            raise fields.wrong("max_soft_tokens", f"one of {', '.join(map(str, self._BUDGETS))}")
        self._budget = int(fields.get("max_soft_tokens", 280))

    def layout(self, width: int, height: int) -> Tiling:
        unit = self.config.pixels_per_token
        scale = math.sqrt(self._budget * unit**2 / (height * width))
        rows, columns = math.floor(scale * height / unit), math.floor(scale * width / unit)
        if not rows:
            rows, columns = 1, min(width // height, self._budget)
        elif not columns:
            rows, columns = min(height // width, self._budget), 1
        resize = Resize(columns * unit, rows * unit, (0, 0, width, height))
        return Tiling((resize,), (self._tokens["boi_token"], self._tokens["eoi_token"]))


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": _Idefics3,
    "qwen3_vl": _Qwen3Vl,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}


def image_processor(
    config: VisionConfig, named_tokens: Mapping[str, str], *overrides: Mapping[str, Any] | None
) -> ImageProcessor:
    """`overrides` are `mm_processor_kwargs`, of which the last counts most."""
    kind = _PROCESSORS[config.kind]
    values, origin = dict(config.processor), "the image processor's config"
    for given in filter(None, overrides):
        origin = "mm_processor_kwargs"
        fields = Fields(given, origin)
        for key, value in {**given, **fields.part("images_kwargs").values}.items():
            if value is None or key in _WITHOUT_EFFECT or key == "images_kwargs":
                continue
            if key not in (*kind.options, "resample") and value != values.get(key):
                known = ", ".join(kind.options)
                raise fields.error(f"{shown(key)} cannot be set for this model. It takes {known}.")
            _override(values, key, value)
    return kind(config, Fields(values, origin), named_tokens)


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    if key == "size" and isinstance(value, Mapping):
        for edge, older_name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            if edge in value:
                values.pop(older_name, None)
        if isinstance(before := values.get(key), Mapping):
            value = {**before, **value}
    values[key] = value


def _with_longer_side(width: int, height: int, length: int) -> tuple[int, int]:
    ratio = width / height
    return (length, int(length / ratio)) if width >= height else (int(length * ratio), length)

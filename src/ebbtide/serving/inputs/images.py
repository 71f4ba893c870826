"""Checks a request's images, from their headers alone, and says what each adds to the prompt."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from ebbtide.chat.images import IMAGE_MARK, GivenImage, Spelling
from ebbtide.config.multimodal import MediaLimits, MultimodalSettings, background_in
from ebbtide.multimodal import sources
from ebbtide.multimodal.placeholders import ImageTokens, PlaceholderSpan, ReadImage
from ebbtide.multimodal.processors import ImageProcessor, image_processor
from ebbtide.request import ModelLimits
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import checked_text, refusal, shown
from ebbtide.types.colors import Color
from ebbtide.types.errors import InvalidRequestError, ModelLoadError
from ebbtide.types.images import MAX_TILE_TOKENS, BadImageError, Preprocessing, naming

MAX_TILES = 4096  # of one image


class ImageOptions(NamedTuple):
    """A request's own, as it gave them."""

    mm_processor_kwargs: object = None
    media_io_kwargs: object = None


class ImagePrompt(NamedTuple):
    """A rendered chat that has images."""

    shown: str  # with a placeholder for each
    text: str
    spans: Sequence[PlaceholderSpan]  # in `text`


class ImageReader:
    """For one model that takes images. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, limits: ModelLimits, settings: MultimodalSettings
    ) -> None:
        assert limits.vision is not None
        self._config = limits.vision
        self._tokenizer = tokenizer
        self._vocab_size = limits.vocab_size
        self._settings = settings
        self._limits = MediaLimits.from_environment()
        self._folder = sources.allowed_folder(settings.allowed_local_media_path)
        self._background = background_in(settings.media_io_kwargs or {})
        self._processor = self._new_processor(None)
        self.spelling = Spelling(self._processor.placeholder, *self._processor.around_placeholder)
        tokenizer.image_spelling = self.spelling

    @cached_property
    def tokens(self) -> ImageTokens:
        added = self._tokenizer.get_added_vocab()
        placeholder, token = self._processor.placeholder, self._processor.image_token
        if added.get(token, self._vocab_size) >= self._vocab_size:
            token = placeholder  # Gemma 3's GGUF files lack it, and no model reads a tile's ids
        if added.get(token, self._vocab_size) >= self._vocab_size or placeholder not in added:
            raise InvalidRequestError(
                f"this model's tokenizer has no token {shown(placeholder)}, so it takes no images.",
                "messages",
            )
        return ImageTokens(placeholder, added[placeholder], token, added[token])

    def in_chat(self, text: str, given: Sequence[GivenImage], options: ImageOptions) -> ImagePrompt:
        """`text` has the images' marks."""
        images = self.read(given, options)
        pieces = IMAGE_MARK.split(text)
        numbers = [int(number) for number in pieces[1::2]]
        for number in set(range(len(images))).difference(numbers):
            raise InvalidRequestError(
                f"The chat template leaves out {images[number].place}. Put the image in a user's "
                "message, or give another template with --chat-template.",
                images[number].place,
            )
        marks = zip(IMAGE_MARK.finditer(text), numbers, strict=True)
        spans = [PlaceholderSpan(*mark.span(), images[number]) for mark, number in marks]
        return ImagePrompt(self.spelling.placeholder.join(pieces[::2]), text, spans)

    def in_data(self, data: object, options: ImageOptions) -> list[ReadImage]:
        """Takes a prompt's `multi_modal_data`."""
        if not isinstance(data, Mapping):
            raise refusal("multi_modal_data", 'a dict such as {"image": image}', data)
        for modality, value in data.items():
            is_empty = value is None or (isinstance(value, list) and not value)
            if modality != "image" and not is_empty:
                raise InvalidRequestError(
                    f"multi_modal_data has {shown(modality)}, but only image is supported.",
                    "multi_modal_data",
                )
        place, value = "multi_modal_data.image", data.get("image")
        if value is None:
            return []
        if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4):
            return self.read([GivenImage(place, value)], options)
        given = [GivenImage(f"{place}[{index}]", each) for index, each in enumerate(value)]
        return self.read(given, options)

    def read(self, given: Sequence[GivenImage], options: ImageOptions) -> list[ReadImage]:
        if len(given) > (most := self._settings.most_images):
            raise InvalidRequestError(
                f"the prompt has {len(given):,} images; at most {most:,} may be provided in one. "
                "Send fewer, or raise --limit-mm-per-prompt.",
                given[most].place,
            )
        processor = self._processor_for(options.mm_processor_kwargs)
        background = self._background_for(options.media_io_kwargs)
        remote = {
            url: place
            for place, url, is_base64 in reversed(given)
            if isinstance(url, str) and not is_base64 and sources.has_scheme(url, "http", "https")
        }
        downloaded: Mapping[str, bytes] = {}
        if remote:
            from ebbtide.multimodal.downloads import Downloads, contents_of  # and with it asyncio

            downloaded = contents_of(
                Downloads(remote, self._settings.allowed_media_domains, self._limits)
            )
        images = []
        for image in given:
            with naming(image.place):
                content = self._content_of(image, downloaded)
                images.append(self._read_one(image.place, content, processor, background))
        return images

    def _content_of(self, image: GivenImage, downloaded: Mapping[str, bytes]) -> object:
        if (content := image.content) is None:
            raise BadImageError(
                "holds no image. Send a data URL or base64: this server keeps no files, and knows "
                "no image by an id alone"
            )
        if isinstance(content, bytearray | memoryview):
            return bytes(content)
        if hasattr(content, "__fspath__"):
            content = os.path.abspath(content.__fspath__())
        if not isinstance(content, str):
            return content
        if sources.has_scheme(content, "data"):
            return sources.data_of(content)
        if image.is_base64:
            return sources.from_base64(content)
        if sources.has_scheme(content, "http", "https"):
            return downloaded[content]
        # "/9j/" is how a JPEG begins in base64.
        is_path = content.startswith("/") and not content.startswith("/9j/")
        if is_path or sources.has_scheme(content, "file"):
            path = checked_text(image.place, content)
            return sources.read_local(path, self._folder, self._limits.most_file_bytes)
        raise BadImageError(
            f"is {shown(content[:40])}, which is no data, http, https or file URL. Write "
            "data:image/png;base64,DATA"
        )

    def _read_one(
        self, place: str, content: object, processor: ImageProcessor, background: Color
    ) -> ReadImage:
        from PIL import __version__ as pillow_version

        from ebbtide.multimodal.headers import read_header
        from ebbtide.multimodal.objects import ImageObject

        limits = self._limits
        if isinstance(content, bytes) and len(content) > limits.most_file_bytes:
            raise sources.too_many_bytes(len(content), limits.most_file_bytes)
        image = (
            read_header(content, limits.most_pixels)
            if isinstance(content, bytes)
            else ImageObject(content, limits.most_pixels)
        )
        layout = processor.layout(image.width, image.height)
        preprocessing = Preprocessing(layout.resizes, processor.resample, background)
        grids = self._checked_grids(preprocessing)
        if isinstance(image, ImageObject):
            image, preprocessing = image.packed(preprocessing)
        # All else that decides the tower's input. Another Pillow may decode a JPEG otherwise.
        header = msgspec.structs.replace(image, data=hashlib.sha256(image.data).digest())
        recipe = msgspec.msgpack.encode((header, preprocessing, self._config, pillow_version))
        digest = hashlib.sha256(recipe).digest()
        return ReadImage(place, digest, image, preprocessing, grids, layout.texts)

    def _checked_grids(self, preprocessing: Preprocessing) -> list[tuple[int, int]]:
        config, sizes = self._config, preprocessing.tile_sizes
        grids = [config.token_grid(*size) for size in sizes]
        for (height, width), (rows, columns) in zip(sizes, grids, strict=True):
            is_too_long = max(height, width) > (config.max_side or max(height, width))
            if is_too_long or rows * columns > MAX_TILE_TOKENS or len(sizes) > MAX_TILES:
                raise BadImageError(
                    f"would be resized to {len(sizes):,} times {width:,} by {height:,} pixels, "
                    "which is more than the model takes. Make it smaller, or lower its size in "
                    "mm_processor_kwargs"
                )
        return grids

    def _new_processor(self, kwargs: Mapping[str, Any] | None) -> ImageProcessor:
        named = self._tokenizer.special_tokens_map
        return image_processor(self._config, named, self._settings.mm_processor_kwargs, kwargs)

    def _processor_for(self, kwargs: object) -> ImageProcessor:
        if kwargs is None:
            return self._processor
        if not isinstance(kwargs, Mapping):
            raise refusal("mm_processor_kwargs", "an object", kwargs)
        try:
            return self._new_processor(kwargs)
        except ModelLoadError as error:
            raise InvalidRequestError(str(error), "mm_processor_kwargs") from None

    def _background_for(self, kwargs: object) -> Color:
        if not isinstance(kwargs, Mapping | None):
            raise refusal("media_io_kwargs", "an object", kwargs)
        try:
            return background_in(kwargs or {}, self._background)
        except ValueError as error:
            raise InvalidRequestError(f"media_io_kwargs {error}.", "media_io_kwargs") from None

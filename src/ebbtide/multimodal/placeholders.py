"""Puts the tokens of a prompt's images where their placeholders stand.

The text around tiles is tokenised with the prompt, since a line break there may merge with its
neighbour. Each tile is one token meanwhile, and is repeated afterwards. A tile is known by where
it was put and never by its id, so the same token in a user's text stays an ordinary one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ebbtide.types import allowance
from ebbtide.types.arrays import Int32Array, Int64Array
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.images import ImageFile, Preprocessing, PromptImage
from ebbtide.types.vision import TilePlace

_BYTES_PER_TOKEN = 32  # of the arrays by which tokens are repeated


class ReadImage(NamedTuple):
    """An image that has no place in a prompt yet."""

    place: str
    digest: bytes
    file: ImageFile
    preprocessing: Preprocessing
    grids: Sequence[tuple[int, int]]  # each tile's rows and columns of tokens
    texts: Sequence[str]  # before each tile, and after the last

    @property
    def num_tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)


class ImageTokens(NamedTuple):
    placeholder: str
    placeholder_id: int
    tile: str
    tile_id: int


class PlaceholderSpan(NamedTuple):
    """The characters of a prompt that stand for an image."""

    start: int
    stop: int
    image: ReadImage


class Outline(NamedTuple):
    """A prompt with one token for each tile."""

    token_ids: Int32Array
    tiles: Int64Array  # where they are; if the prompt's start is cut off, only the last are left
    images: Sequence[ReadImage]


class Expanded(NamedTuple):
    token_ids: Int32Array
    images: tuple[PromptImage, ...]
    prefix_lengths: tuple[int, ...] = ()


class OutlineText:
    """The text of an `Outline`."""

    def __init__(self, text: str, spans: Sequence[PlaceholderSpan], tokens: ImageTokens) -> None:
        self._spans, self._tokens = spans, tokens
        self._is_tile: list[bool] = []  # for each time that the text has the tiles' token
        self._growths: list[int] = []  # characters, for each span
        pieces: list[str] = []
        position = 0
        for start, stop, image in spans:
            pieces += (text[position:start], tokens.tile.join(image.texts))
            self._is_tile += [False] * pieces[-2].count(tokens.tile)
            for around in image.texts:
                self._is_tile += [False] * around.count(tokens.tile) + [True]
            self._is_tile.pop()
            self._growths.append(len(pieces[-1]) - (stop - start))
            position = stop
        pieces.append(text[position:])
        self._is_tile += [False] * pieces[-1].count(tokens.tile)
        self.text = "".join(pieces)

    def length_of(self, prefix: int) -> int:
        """Takes that of a prefix of the given text."""
        growth = 0
        for span, more in zip(self._spans, self._growths, strict=True):
            if span.stop > prefix:
                return min(prefix, span.start) + growth
            growth += more
        return prefix + growth

    def outline(self, token_ids: Int32Array, is_whole: bool) -> Outline:
        """Takes the text's tokens, or only the last of them."""
        (found,) = np.nonzero(token_ids == self._tokens.tile_id)
        num_missing = len(self._is_tile) - len(found)
        if num_missing < 0 or (num_missing and is_whole):
            raise InvalidRequestError(
                f"the tokenizer does not keep {self._tokens.tile} apart from the text around it.",
                "prompt",
            )
        tiles = found[np.array(self._is_tile[num_missing:], np.bool_)]
        return Outline(token_ids, tiles, [span.image for span in self._spans])


def spans_of_placeholders(
    text: str, images: Sequence[ReadImage], placeholder: str
) -> list[PlaceholderSpan]:
    """For a prompt that its caller wrote out."""
    _check_count(text.count(placeholder), images, placeholder)
    spans, position = [], 0
    for image in images:
        start = text.index(placeholder, position)
        position = start + len(placeholder)
        spans.append(PlaceholderSpan(start, position, image))
    return spans


def outline_of_ids(
    token_ids: Int32Array,
    images: Sequence[ReadImage],
    tokens: ImageTokens,
    encode: Callable[[str], Int32Array],
) -> Outline:
    """The ids have a placeholder for each image, or else all that transformers' processor gives."""
    if (outline := _from_expanded(token_ids, images, tokens.tile_id)) is not None:
        return outline
    (found,) = np.nonzero(token_ids == tokens.placeholder_id)
    _check_count(len(found), images, tokens.placeholder)
    pieces: list[Int32Array] = []
    tiles = []
    length = position = 0
    for place, image in zip(found.tolist(), images, strict=True):
        own = OutlineText("", [PlaceholderSpan(0, 0, image)], tokens)
        outline = own.outline(encode(own.text), is_whole=True)
        length += place - position
        pieces += (token_ids[position:place], outline.token_ids)
        tiles.append(outline.tiles + length)
        length, position = length + len(outline.token_ids), place + 1
    return Outline(np.concatenate([*pieces, token_ids[position:]]), np.concatenate(tiles), images)


def expanded_length(outline: Outline) -> int:
    sizes = _tile_sizes(outline.images)
    return len(outline.token_ids) + int((sizes[len(sizes) - len(outline.tiles) :] - 1).sum())


def expand(
    outline: Outline,
    prefix_lengths: Sequence[int] = (),
    keep: int | None = None,
    num_leading: int = 0,
) -> Expanded:
    """Keeps the last `keep` tokens at most, with the leading ones, and no part of an image."""
    token_ids, tiles, images = outline
    allowance.borrow(_BYTES_PER_TOKEN * len(token_ids))
    sizes = _tile_sizes(images)
    num_lost = len(sizes) - len(tiles)
    repeats = np.ones(len(token_ids), np.int64)
    repeats[tiles] = sizes[num_lost:]
    tiles = np.concatenate([np.full(num_lost, -1), tiles])
    first = num_leading  # of the tokens after those that stay
    if keep is not None:
        to_end = repeats[::-1].cumsum()[::-1]
        first = max(first, int(np.count_nonzero(to_end > keep - num_leading)))
    kept = []
    for image in images:
        own, tiles = tiles[: len(image.grids)], tiles[len(image.grids) :]
        if own[0] < first:
            first = max(first, int(own[-1]) + 1)
        else:
            kept.append((image, own))
    repeats[num_leading:first] = 0
    starts = np.concatenate([[0], repeats.cumsum()])
    allowance.keep(token_ids.itemsize * int(starts[-1]))
    return Expanded(
        token_ids.repeat(repeats),
        tuple(_placed(image, starts[own].tolist()) for image, own in kept),
        tuple(int(starts[length]) for length in prefix_lengths if length > first),
    )


def _placed(image: ReadImage, starts: list[int]) -> PromptImage:
    tiles = tuple(TilePlace(start, *grid) for start, grid in zip(starts, image.grids, strict=True))
    return PromptImage(image.digest, image.file, image.preprocessing, tiles, image.place)


def _tile_sizes(images: Sequence[ReadImage]) -> Int64Array:
    return np.array([rows * columns for each in images for rows, columns in each.grids], np.int64)


def _from_expanded(
    token_ids: Int32Array, images: Sequence[ReadImage], tile_id: int
) -> Outline | None:
    sizes = _tile_sizes(images)
    (found,) = np.nonzero(token_ids == tile_id)
    if len(found) != sizes.sum():
        return None
    ends = sizes.cumsum()
    starts = found[ends - sizes]
    if (found[ends - 1] - starts != sizes - 1).any():
        return None
    is_kept = token_ids != tile_id
    is_kept[starts] = True
    return Outline(token_ids[is_kept], is_kept.cumsum()[starts] - 1, images)


def _check_count(num_placeholders: int, images: Sequence[ReadImage], placeholder: str) -> None:
    if num_placeholders != len(images):
        raise InvalidRequestError(
            f"prompt has {placeholder} {num_placeholders:,} times, and multi_modal_data has "
            f"{len(images):,} images. Write it once for each.",
            "prompt",
        )

"""Images in a conversation: each becomes a mark in its message's text, until it is rendered.

So all that checks and rewrites messages sees only text. No caller can spell a mark, and one who
spells the model's own placeholder gets that token and no image.
"""

import functools
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES, MEDIA_KEY, Message, normalize_messages
from ebbtide.types.checks import checked_list, is_list, refusal, shown
from ebbtide.types.errors import InvalidRequestError

# Digits alone, which no template's filter changes. No reply and no log ever has them.
_SECRET = f"{secrets.randbelow(10**24):024}"
IMAGE_MARK = re.compile(rf"\[{_SECRET}:(\d+)\]")
_UNNUMBERED = f"[{_SECRET}?]"
_PART_END = f"[{_SECRET}.]"  # between two parts of text
# With the line breaks by which a message's parts are joined.
_BETWEEN_PARTS = re.compile(rf"\n?(\[{_SECRET}:\d+\])\n?|{re.escape(_PART_END)}\n?")

IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")
_URL_KEYS = ("image_url", "image_pil", "image", "url", "path")
_BASE64_KEYS = ("data", "base64")

Render: TypeAlias = Callable[[str, list[Message]], str]  # takes a template and a conversation


class GivenImage(NamedTuple):
    place: str  # in the request
    content: object  # a URL, base64, a file's bytes, a Pillow image, an array, or None
    is_base64: bool = False


class Spelling(NamedTuple):
    """How a family's templates write an image."""

    placeholder: str
    before: str = ""
    after: str = ""


def image_mark(number: int) -> str:
    return f"[{_SECRET}:{number}]"


def take_images(messages: object) -> tuple[list[object], list[GivenImage]]:
    """The messages with marks in place of their images. Other media are refused by name."""
    images: list[GivenImage] = []
    listed = checked_list("messages", messages, MAX_MESSAGES)
    return [_marked(f"messages[{at}]", each, images) for at, each in enumerate(listed)], images


def without_images(message: object) -> Message:
    """Normalised, with only its text."""
    [normalized] = normalize_messages([_marked("messages[-1]", message, [])])
    text = normalized["content"].replace(_PART_END, "")
    return normalized | {"content": "\n".join(filter(None, _BETWEEN_PARTS.split(text)[::2]))}


def given_image(place: str, part: Mapping[str, Any]) -> GivenImage:
    """Takes a part of OpenAI's, Anthropic's, vLLM's, LangChain's or transformers'.

    Its `uuid` is not read, since an image is known by its content, and nor is its `detail`.
    """
    for fields in (part, part.get("image_url"), part.get("source")):
        if not isinstance(fields, Mapping):
            continue
        for key in (*_URL_KEYS, *_BASE64_KEYS):
            if isinstance(value := fields.get(key), GivenImage):
                return value
            is_blank = value is None or (isinstance(value, str) and not value)
            if not (is_blank or isinstance(value, Mapping)):
                return GivenImage(place, value, key in _BASE64_KEYS)
    return GivenImage(place, None)


def image_part(place: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """For another protocol's translation into messages. Errors will name its own `place`."""
    return {"type": part["type"], "image": given_image(place, part)}


def refuse_images(messages: object, why: str) -> None:
    """For a model that takes none. `why` is a clause, or empty."""
    for at, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        parts = message.get("content") if isinstance(message, dict) else None
        for index, part in enumerate(parts if isinstance(parts, list) else ()):
            if isinstance(part, dict) and part.get("type") in IMAGE_TYPES:
                image, place = part.get("image"), f"messages[{at}].content[{index}]"
                place = image.place if isinstance(image, GivenImage) else place
                raise text_only(place, f"is an image, of type {shown(part['type'])}", why)


def text_only(place: str, what: str, why: str) -> InvalidRequestError:
    reason = f": {why}" if why else ""
    return InvalidRequestError(f"{place} {what}, but this model takes only text{reason}.", place)


def has_images(conversation: list[Message]) -> bool:
    return any(_SECRET in message["content"] for message in conversation)


def with_images(render: Render, spelling: Spelling, tries_parts: bool) -> Render:
    """In the result's text, each image's mark stands where its placeholder would."""
    return functools.partial(_render_images, render, spelling, tries_parts)


def _render_images(
    render: Render, spelling: Spelling, tries_parts: bool, source: str, conversation: list[Message]
) -> str:
    """A template gets typed parts, as from transformers. One that cannot place all gets text."""
    marks = [found[0] for each in conversation for found in IMAGE_MARK.finditer(each["content"])]
    if tries_parts and spelling.placeholder in source:
        try:
            marking = source.replace(spelling.placeholder, _UNNUMBERED)
            first, *rest = render(marking, list(map(_as_parts, conversation))).split(_UNNUMBERED)
        except InvalidRequestError:
            rest = []
        if rest and len(rest) == len(marks):
            return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    def spelled(found: re.Match[str]) -> str:
        return f"{spelling.before}{found[0]}{spelling.after}"

    return IMAGE_MARK.sub(spelled, render(source, conversation).replace(_PART_END, ""))


def _marked(name: str, message: object, images: list[GivenImage]) -> object:
    if not isinstance(message, Mapping):
        return message
    content, attached = message.get("content"), message.get("images") or []  # as Ollama has them
    for key, value in message.items():
        if key != "images" and isinstance(value, str | list | dict) and value and _is_media(key):
            raise _unsupported(name, f"has {shown(key)}")
    parts = [content] if isinstance(content, str | Mapping) else content
    parts = checked_list(f"{name}.content", parts, MAX_ITEMS) if is_list(parts) else []
    first = len(images)
    for index, each in enumerate(checked_list(f"{name}.images", attached, MAX_ITEMS)):
        is_base64 = isinstance(each, str) and ":" not in each[:16]
        images.append(GivenImage(f"{name}.images[{index}]", each, is_base64))
    marked: list[object] = [{"text": image_mark(number)} for number in range(first, len(images))]
    is_after_text = False
    for index, part in enumerate(parts):
        place, kind = f"{name}.content[{index}]", _type_of(part)
        if isinstance(part, Mapping) and kind in IMAGE_TYPES:
            mark = image_mark(len(images))
            images.append(given_image(place, part))
            marked.append({"text": mark, "cache_control": part.get("cache_control")})
        elif _is_media(kind):
            raise _unsupported(place, f"has type {shown(kind)}")
        else:
            if is_after_text:
                marked[-1] = _with_end(marked[-1])
            marked.append(part)
        is_after_text = kind not in IMAGE_TYPES
    if len(images) == first:
        return message
    if content is not None and not (isinstance(content, str | Mapping) or is_list(content)):
        raise refusal(f"{name}.content", "a string or a list of parts", content)
    return {**message, "content": marked, "images": None}


def _type_of(part: object) -> object:
    if not isinstance(part, Mapping):
        return "text"
    kind = part.get("type")  # vLLM lets a part go without one
    if isinstance(kind, str):
        return kind
    return next((key for key in part if _is_media(key) or key == "image_pil"), "text")


def _is_media(key: object) -> bool:
    return isinstance(key, str) and MEDIA_KEY.search(key) is not None


def _with_end(part: object) -> object:
    if isinstance(part, str):
        return part + _PART_END
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {**part, "text": part["text"] + _PART_END}
    return part


def _as_parts(message: Message) -> Message:
    if _SECRET not in message["content"]:
        return message
    parts = []
    for index, piece in enumerate(_BETWEEN_PARTS.split(message["content"])):
        if piece:
            parts.append({"type": "image"} if index % 2 else {"type": "text", "text": piece})
    return message | {"content": parts}


def _unsupported(place: str, what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{place} {what}, but this model takes only text, and images as parts of type image_url. "
        "Audio, video, files and embeddings are not supported.",
        place,
    )

"""Puts what a request names by id, an earlier response or one of its items, into its input."""

from collections.abc import Callable, Sequence
from typing import Any

from ebbtide.chat.messages import MAX_MESSAGES
from ebbtide.server.decoding import decode_object
from ebbtide.server.errors import HttpError
from ebbtide.types.checks import check_count, checked_text, refusal, shown

# For an id, the JSON of the items that it stands for. None if it is not stored.
Recall = Callable[[str], Sequence[bytes] | None]

NOT_STORED = (
    "It may have been made with store set to false, been deleted, or made room for newer ones, "
    "and none outlasts a restart."
)


def named_ids(fields: dict[str, Any]) -> list[str]:
    """Those that `whole_input` would recall."""
    ids = [item["id"] for item in _given_items(fields) if _is_reference(item)]
    previous = _previous_id(fields)
    return [previous, *ids] if previous else ids


def whole_input(fields: dict[str, Any], recall: Recall) -> list[Any]:
    items: list[
        Any
    ] = []  # stored ones are decoded last, once it is known that they are not too many
    if previous := _previous_id(fields):
        if (earlier := recall(previous)) is None:
            raise _not_stored("previous_response_id", previous, "previous_response_not_found")
        items += earlier
    for index, item in enumerate(_given_items(fields)):
        if not _is_reference(item):
            items.append(item)
        elif (found := recall(item["id"])) is not None:
            items += found
        else:
            raise _not_stored(f"input[{index}].id", item["id"], "item_not_found")
        check_count("input", len(items), MAX_MESSAGES)
    return [decode_object(item) if isinstance(item, bytes) else item for item in items]


def as_items(given: object) -> list[Any]:
    """Text is the user's message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise refusal("input", "a string or a list of items", given)
    return given


def _given_items(fields: dict[str, Any]) -> list[Any]:
    items = as_items(fields.get("input", []))
    check_count("input", len(items), MAX_MESSAGES)
    return items


def _previous_id(fields: dict[str, Any]) -> str:
    return checked_text("previous_response_id", fields.get("previous_response_id", ""))


def _is_reference(item: object) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("id"), str)):
        return False
    return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))


def _not_stored(param: str, given_id: str, code: str) -> HttpError:
    message = f"{param} {shown(given_id)} was not found. {NOT_STORED} Send the items themselves."
    return HttpError(404, message, param=param, code=code)

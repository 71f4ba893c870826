"""Which markers a model thinks between, and whether a prompt has already written them."""

from ebbtide.sampling_params import Thinking

_TAGS = ("<think>", "</think>")
_MISTRAL = ("[THINK]", "[/THINK]")


def thinking_markers(parser: str, template: str) -> tuple[str, str] | None:
    """`parser` is the setting: under "auto", the markers that the template mentions."""
    if parser == "auto":
        for start, end in (_TAGS, _MISTRAL):
            if start in template or end in template:
                return start, end
        return None
    if parser == "none":
        return None
    return _MISTRAL if parser == "mistral" else _TAGS


def thinking_after(prompt: str, continued: str, markers: tuple[str, str]) -> Thinking | None:
    """None if the reply starts past its thinking. `continued` is the text that it goes on from.

    Only the reply's own turn counts, since earlier ones may quote a marker.
    """
    start, end = markers
    if continued.strip():
        is_open = continued.lstrip().startswith(start) and end not in continued
        return Thinking(start, end, is_open=True) if is_open else None
    written = prompt.rstrip()
    return None if written.endswith(end) else Thinking(start, end, written.endswith(start))

"""Reads the fields with which a request asks for structured output, in all their spellings."""

import json
from typing import Any

import msgspec

from ebbtide.sampling_params import KINDS, StructuredOutputsParams
from ebbtide.server.openai.requests import GenerationRequest, ResponseFormat, TokenizeRequest
from ebbtide.server.openai.responses.requests import ResponseRequest
from ebbtide.types.errors import InvalidRequestError

_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


def structured_outputs_of(
    request: GenerationRequest | TokenizeRequest | ResponseRequest,
) -> StructuredOutputsParams | None:
    """The options in `structured_outputs` hold for a constraint in any of the fields."""
    whitespace = getattr(request, "guided_whitespace_pattern", None)
    options: dict[str, Any] = {"whitespace_pattern": whitespace}
    asked: dict[str, tuple[str, Any]] = {}  # the kind and the constraint, by the field's name
    if request.structured_outputs is not None:
        for name, value in msgspec.structs.asdict(request.structured_outputs).items():
            if value is None or value is False or name == "disable_fallback":
                continue
            if name in KINDS:
                asked[f"structured_outputs.{name}"] = (name, value)
            else:
                options[name] = value
    for name, kind in _GUIDED.items():
        if (value := getattr(request, name, None)) is not None:
            asked[name] = (kind, value)
    if request.response_format is not None and request.response_format.type != "text":
        # Clients send json_object as a matter of course, beside a schema that says more.
        has_schema = any(kind == "json" for kind, _ in asked.values())
        if not (has_schema and request.response_format.type == "json_object"):
            asked["response_format"] = _from_format(request.response_format)
    if not asked:
        return None
    (name, constraint), *others = asked.items()
    for other_name, other in others:
        if other != constraint:
            raise InvalidRequestError(
                f"{name} and {other_name} both constrain the output. Give only one.", other_name
            )
    options["asked_in"] = name.partition(".")[0]
    return StructuredOutputsParams(**dict([constraint]), **options)


def _from_format(asked: ResponseFormat) -> tuple[str, Any]:
    if asked.type == "structural_tag":
        return "structural_tag", json.dumps(
            {"structures": asked.structures, "triggers": asked.triggers}
        )
    schema = asked.schema if asked.json_schema is None else asked.json_schema.schema
    if schema is not None:
        return "json", schema
    if asked.type == "json_object" or asked.json_schema is not None:  # its schema is optional
        return "json_object", True
    raise InvalidRequestError(
        "response_format has the type json_schema, but no json_schema.", "response_format"
    )

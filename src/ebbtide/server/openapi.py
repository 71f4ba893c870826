"""The OpenAPI document, made from the structs that read and write the bodies."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from ebbtide.server.access import KeyRing
from ebbtide.server.openai.replies import ErrorReply
from ebbtide.server.routes import ADMINISTRATIVE, OPEN_PATHS, Operation
from ebbtide.version import __version__

_TEXT = {"schema": {"type": "string"}}


def openapi_document(
    operations: Sequence[Operation], root_path: str, keys: KeyRing
) -> dict[str, Any]:
    used = (shape for item in operations for shape in (item.body, item.reply) if shape)
    shapes = list(dict.fromkeys([ErrorReply, *used]))
    references, schemas = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    content: dict[Any, Any] = {
        shape: {"application/json": {"schema": reference}}
        for shape, reference in zip(shapes, references, strict=True)
    }
    content[None] = {"text/plain": _TEXT}

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        described = _describe(operation, content)
        needs_admin_key = keys.has_admin_keys and operation in ADMINISTRATIVE
        if needs_admin_key or (keys.has_keys and operation.path not in OPEN_PATHS):
            described["security"] = [{"apiKey": []}]
        paths.setdefault(operation.path, {})[operation.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ebbtide", "version": __version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, content: dict[Any, Any]) -> dict[str, Any]:
    success = content[operation.reply] | ({"text/event-stream": {}} if operation.streams else {})
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "query", **_TEXT} for name in operation.query
    ]
    if "{model}" in operation.path:
        parameters.append({"name": "model", "in": "path", "required": True, **_TEXT})
    described: dict[str, Any] = {
        "summary": inspect.getdoc(operation.handler) or "",
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success.", "content": success},
            "default": {"description": "An error.", "content": content[ErrorReply]},
        },
    }
    if operation.body is not None:
        described["requestBody"] = {"required": True, "content": content[operation.body]}
    return described

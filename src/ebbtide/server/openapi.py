"""The OpenAPI document, made from the structs that read and write the bodies."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ebbtide.server.access import KeyRing
from ebbtide.server.routes import ADMINISTRATIVE, OPEN_PATHS, Operation
from ebbtide.version import __version__

_TEXT = {"schema": {"type": "string"}}


def openapi_document(
    operations: Sequence[Operation], root_path: str, keys: KeyRing
) -> dict[str, Any]:
    used = ((item.protocol.error_shape, item.body, item.reply) for item in operations)
    shapes = list(dict.fromkeys(shape for of_route in used for shape in of_route if shape))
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
    failure = content[operation.protocol.error_shape]
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "query", **_TEXT} for name in operation.query
    ]
    for name in re.findall(r"\{(\w+)\}", operation.path):
        parameters.append({"name": name, "in": "path", "required": True, **_TEXT})
    described: dict[str, Any] = {
        "summary": inspect.getdoc(operation.handler) or "",
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success.", "content": success},
            "default": {"description": "An error.", "content": failure},
        },
    }
    if operation.body is not None:
        described["requestBody"] = {"required": True, "content": content[operation.body]}
    return described

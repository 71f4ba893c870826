"""The part of the public surface that only a running Ebbtide shows: routes, metrics, choices."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ebbtide.bench.serve.local_server import local_server
from ebbtide.config.parsing.file import RECORD_KEY

# SmolLM2-360M's shapes. No weights are read.
SHAPES = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
TINY = {"vocab_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
# Whatever else would make the choices depend on the machine.
MACHINE = "--device cpu --num-threads 2 --memory-limit 2GiB"
PRESETS = ("latency", "throughput", "offline")

Entries = Iterator[tuple[str, str]]


def entries() -> Entries:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES))
        yield from _chosen_settings(folder)
        model = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        settings = {"device": "cpu", "enable_admin_routes": True}
        with local_server(
            [model | {"hf_overrides": TINY, "enable_lora": True}], **settings
        ) as server:
            yield from _routes(json.loads(server.request("GET", "/openapi.json").body))
            yield from _metrics(server.request("GET", "/metrics").body.decode())


def _chosen_settings(folder: str) -> Entries:
    """The defaults that are worked out at start, and what each preset sets."""
    command = [sys.executable, "-m", "ebbtide", "config", folder, "--format", "json"]
    environment = os.environ | {"EBBTIDE_ISA": "portable"}
    for preset in (None, *PRESETS):
        flags = MACHINE.split() + (["--preset", preset] if preset else [])
        output = subprocess.check_output([*command, *flags], env=environment)
        for name, row in json.loads(output)[RECORD_KEY].items():
            if row["source"] == ("preset" if preset else "derived") and folder not in str(row):
                yield f"chosen --{name} by {preset or 'default'}", json.dumps(row["value"])


def _routes(document: dict[str, Any]) -> Entries:
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route, "exists"
            for parameter in operation["parameters"]:
                yield f"{route} {parameter['in']}.{parameter['name']}", "optional or in the path"
            sides = {"body": operation.get("requestBody"), "reply": operation["responses"]["200"]}
            for side, described in sides.items():
                if described and "application/json" in described["content"]:
                    schema = described["content"]["application/json"]["schema"]
                    yield from _fields(f"{route} {side}", schema, schemas)


def _fields(name: str, schema: dict[str, Any], schemas: dict[str, Any]) -> Entries:
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        if isinstance(inner, dict):
            yield from _fields(name, inner, schemas)
    for field, inner in schema.get("properties", {}).items():
        yield f"{name}.{field}", "required" if field in schema.get("required", ()) else "optional"
        yield from _fields(f"{name}.{field}", inner, schemas)


def _metrics(text: str) -> Entries:
    for family in text_string_to_metric_families(text):
        if ":" in family.name:  # the others are the Prometheus library's
            yield f"metric {family.name}", "exists"
            yield f"metric {family.name} type", family.type
            for sample in family.samples:
                for label in sample.labels.keys() - {"le"}:
                    yield f"metric {family.name} label {label}", "exists"

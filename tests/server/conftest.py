"""Servers that many tests share, and a way to start one for a single test."""

import contextlib
import json
import ssl

import jsonschema
import pytest
import trustme

from tests.checkpoints import CHAT_TEMPLATE, edit_json, write_checkpoint
from tests.server.servers import Server

# Adds a start token, as its tokenizer does, and refuses some conversations.
PICKY_TEMPLATE = (
    "{% if messages[0]['role'] == 'assistant' %}"
    "{{ raise_exception('the user must speak first') }}{% endif %}"
    "<|endoftext|>{{ greeting }}" + CHAT_TEMPLATE
)
START_TOKEN_FIRST = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {
        "<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}
    },
}


@pytest.fixture(scope="session")
def picky_llama(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("picky"), seed=1)
    edit_json(folder / "tokenizer_config.json", chat_template=PICKY_TEMPLATE)
    edit_json(folder / "tokenizer.json", post_processor=START_TOKEN_FIRST)
    return folder


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory, long_llama, picky_llama, smol_135m):
    folder = tmp_path_factory.mktemp("shared-server")
    models = [
        {"model": str(long_llama), "served_model_name": ["tiny", "team/tiny"]},
        {"model": str(picky_llama), "served_model_name": "picky", "scheduling_policy": "priority"},
        {"model": str(smol_135m), "served_model_name": "smol", "max_model_len": 1024},
    ]
    models[1]["max_num_seqs"] = 1
    (folder / "serve.yaml").write_text(json.dumps({"models": models}))
    flags = ["--enable-admin-routes", "--profile-result-dir", folder / "traces"]
    flags += ["--sse-keep-alive-interval", "0.2", "--memory-limit", "2GiB"]
    with Server(folder, "--config", folder / "serve.yaml", *flags) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """Three models and every route. After each test it still answers, and holds no block."""
    yield shared_server
    assert shared_server.complete(max_tokens=1).status == 200
    shared_server.wait_until_idle()
    assert "Traceback" not in shared_server.log


@pytest.fixture(scope="package")
def guarded(tmp_path_factory, long_llama):
    """One model behind TLS and an API key, with tight limits and requests in its log."""
    folder = tmp_path_factory.mktemp("guarded-server")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
    flags = {
        "--served-model-name": "tiny",
        "--ssl-keyfile": folder / "key.pem",
        "--ssl-certfile": folder / "certificate.pem",
        "--allowed-origins": "https://friend.example",
        "--root-path": "/llm",
        "--max-num-queued-reqs": 3,
        "--max-body-bytes": "64KiB",
        "--client-timeout": 1.5,
        "--stall-timeout": 1,
        "--stream-interval": 4,
    }
    words = [word for pair in flags.items() for word in pair]
    words += ["--api-key", "first-secret", "second-secret"]
    words += ["--enable-sleep-mode", "--enable-log-requests", "--trust-request-chat-template"]
    with Server(folder, long_llama, *words) as server:
        server.tls = ssl.create_default_context()
        authority.configure_trust(server.tls)
        server.headers = {"Authorization": "Bearer first-secret"}
        yield server.ready()


@pytest.fixture
def launch(tmp_path_factory, long_llama):
    """Starts a server of the model "tiny" that ends with the test."""
    with contextlib.ExitStack() as stack:

        def launch(*flags, model=long_llama, environment=None):
            folder = tmp_path_factory.mktemp("server")
            words = (model, "--served-model-name", "tiny", *flags)
            return stack.enter_context(Server(folder, *words, environment=environment))

        yield launch


def with_nullable_as_type(schema):
    """The document is OpenAPI 3.1, but still has some of 3.0's `nullable`."""
    if isinstance(schema, list):
        return [with_nullable_as_type(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {key: with_nullable_as_type(value) for key, value in schema.items()}
    return {"anyOf": [rest, {"type": "null"}]} if schema.get("nullable") is True else rest


@pytest.fixture(scope="session")
def validate(shared_data):
    document = json.loads((shared_data / "openai_openapi.json").read_text())
    components = {"schemas": with_nullable_as_type(document["components"]["schemas"])}

    def validate(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return validate

"""What `check_base_install` runs inside the new environment. The argument names the check."""

import importlib
import importlib.util
import json
import pkgutil
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import ebbtide

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_LINE_TOKEN = 198
EXTRAS = ("torch", "transformers", "triton", "ray", "pyarrow", "matplotlib")
# Small enough for an emulator.
TINY = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 256, "vocab_size": 512}
TINY |= {"num_attention_heads": 3, "num_key_value_heads": 1}
PATIENCE_SECONDS = 600  # the model may have to be downloaded
SELF_SIGN = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
SELF_SIGN += " -addext subjectAltName=IP:127.0.0.1"


def imports() -> None:
    """Every module imports, or lacks only what an extra brings."""
    for package in EXTRAS:
        if importlib.util.find_spec(package):
            sys.exit(f"error: the base install has {package}")
    for module in pkgutil.walk_packages(ebbtide.__path__, "ebbtide."):
        try:
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            is_optional = {"cuda", "cluster", "distributed", "plots"} & set(module.name.split("."))
            if error.name not in EXTRAS or not is_optional:
                raise


def floors() -> None:
    """Prints the oldest release of each dependency in the pyproject.toml on standard input."""
    project = tomllib.load(sys.stdin.buffer)["project"]
    if project["requires-python"] == f">={sys.version_info.major}.{sys.version_info.minor}":
        for requirement in project["dependencies"]:
            name, _, versions = requirement.partition(">=")
            print(f"{name}=={versions.partition(',')[0]}")


def serve() -> None:
    """Downloads, then serves over TLS: a completion, grammars, a chat, metrics and the page."""
    program = Path(sys.executable).with_name("ebbtide")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_output([program, "plan", MODEL, "--download-dir", folder])
        key, certificate = f"{folder}/key.pem", f"{folder}/certificate.pem"
        subprocess.check_output(
            [*SELF_SIGN.split(), "-keyout", key, "-out", certificate], stderr=subprocess.STDOUT
        )
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        flags = ["--port", str(port), "--ssl-keyfile", key, "--ssl-certfile", certificate]
        with subprocess.Popen([program, "serve", MODEL, *flags]) as server:
            try:
                _check_replies(_Client(server, port, certificate))
            finally:
                server.terminate()
    if server.returncode:
        sys.exit(f"error: the server ended with status {server.returncode}")


class _Client:
    def __init__(self, server: subprocess.Popen[bytes], port: int, certificate: str) -> None:
        self._server = server
        self._url = f"https://127.0.0.1:{port}"
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))

    def ask(self, route: str, **fields: object) -> str:
        body = json.dumps({"temperature": 0, **fields}).encode() if fields else None
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self._url + route, body, headers)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._server.poll() is None and time.monotonic() < deadline:
            try:
                with self._opener.open(request, timeout=PATIENCE_SECONDS) as reply:
                    return reply.read().decode()
            except urllib.error.URLError as error:
                if not isinstance(error.reason, ConnectionRefusedError):
                    raise
                time.sleep(0.05)
        sys.exit("error: the server did not start")

    def complete(self, prompt: str, **fields: object) -> str:
        reply = self.ask("/v1/completions", prompt=prompt, **fields)
        return json.loads(reply)["choices"][0]["text"]


def _check_replies(client: _Client) -> None:
    _expect("Paris", client.complete("The capital of France is", max_tokens=8))
    _expect(r"\A[0-9]{3}\Z", client.complete("Pi is", guided_regex=r"[0-9]{3}"))
    # Only the bound on whitespace lets a model end that favours new lines.
    flags = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    favoured = {"logit_bias": {NEW_LINE_TOKEN: 100}, "max_tokens": 100}
    _expect(r"\A\[\s*\w+\s*,\s*\w+\s*\]\Z", client.complete("A:", guided_json=flags, **favoured))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    events = client.ask("/v1/chat/completions", messages=messages, max_tokens=16, stream=True)
    _expect(r"(?s)Paris.*data: \[DONE\]", events)
    _expect(r"vllm:generation_tokens_total\S* [1-9]", client.ask("/metrics"))
    _expect("<title>Ebbtide", page := client.ask("/"))
    for path in re.findall(r'(?:src|href)="(ui/[^"]+)"', page):
        _expect(r"\S", client.ask(f"/{path}"))
    _expect("hljs", client.ask("/ui/vendor/highlight.min.js"))


def _expect(pattern: str, reply: str) -> None:
    if not re.search(pattern, reply):
        sys.exit(f"error: expected {pattern}, and the server said {reply!r}")


def tokens() -> None:
    """Prints what a random model draws in each number format."""
    params = ebbtide.SamplingParams(max_tokens=8, seed=1, top_p=0.9, ignore_eos=True)
    for weights, cache in ((None, "auto"), ("int8", "int8"), ("int4", "auto")):
        formats = {"quantization": weights, "kv_cache_dtype": cache}
        with ebbtide.LLM(
            MODEL, load_format="dummy", hf_overrides=TINY, skip_tokenizer_init=True, **formats
        ) as llm:
            [output] = llm.generate({"prompt_token_ids": list(range(40))}, params, use_tqdm=False)
            print(output.outputs[0].token_ids)


if __name__ == "__main__":
    {"floors": floors, "imports": imports, "serve": serve, "tokens": tokens}[sys.argv[1]]()

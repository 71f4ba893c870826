"""What `check_base_install` runs inside the new environment. The argument names the check."""

import importlib
import importlib.util
import json
import pkgutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import ebbtide

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRAS = ("torch", "transformers", "triton", "ray", "pyarrow", "matplotlib")
# Small enough for an emulator.
TINY = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 256, "vocab_size": 512}
TINY |= {"num_attention_heads": 3, "num_key_value_heads": 1}
PATIENCE_SECONDS = 600  # the model may have to be downloaded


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
            is_optional = {"cuda", "cluster", "parallel"} & set(module.name.split("."))
            if error.name not in EXTRAS or not (is_optional or module.name.endswith("_plot")):
                raise


def serve() -> None:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    program = Path(sys.executable).with_name("ebbtide")
    with subprocess.Popen([program, "serve", MODEL, "--port", str(port)]) as server:
        try:
            text = _complete(server, port, prompt="The capital of France is", max_tokens=8)
            digits = _complete(server, port, prompt="Pi is", guided_regex=r"[0-9]{3}")
        finally:
            server.terminate()
    print(f"The capital of France is{text}")
    if "Paris" not in text or not digits.isdigit() or server.returncode:
        sys.exit(f"error: the server said {text!r} and {digits!r}; status {server.returncode}")


def _complete(server: subprocess.Popen[bytes], port: int, **fields: object) -> str:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps({"temperature": 0, **fields}).encode(),
        {"content-type": "application/json"},
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with without_proxy.open(request, timeout=PATIENCE_SECONDS) as reply:
                return json.load(reply)["choices"][0]["text"]
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.05)
    sys.exit("error: the server did not start")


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
    {"imports": imports, "serve": serve, "tokens": tokens}[sys.argv[1]]()

"""Runs `ebbtide serve` as a user would, on loopback, and talks to it with the standard library."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 60  # seconds; only a fault uses it up

LONG = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True}  # for the model "tiny"


def wait_until(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_refuse_constant)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def read(cls, response):
        return cls(response.status, response.headers, response.read())

    @property
    def json(self):
        return strict_json(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def chunks(self):
        """The events of a stream, whose framing is checked on the way."""
        assert self.headers["content-type"].startswith("text/event-stream"), self.body
        *events, done, rest = self.body.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        data = [event for event in events if not event.startswith(b":")]
        assert all(event.startswith(b"data: ") and b"\n" not in event for event in data)
        return [strict_json(event[6:]) for event in data]


class Server:
    def __init__(self, folder, *arguments, program="ebbtide serve", environment=None, prefix=()):
        self.log_path = folder / "serve.log"
        self.tls = None
        self.headers = {}
        inherited = {key: value for key, value in os.environ.items() if "API_KEY" not in key}
        command = [*prefix, sys.executable, "-m", *program.split(), *map(str, arguments)]
        if not {"--port", "--uds"} & set(command):
            command += ["--port", "0"]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | (environment or {}),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()

    def ready(self):
        self.wait_for_url()
        [self.engine] = psutil.Process(self.process.pid).children()
        return self

    def wait_for_url(self, patience=PATIENCE):
        def announced():
            has_ended = self.process.poll() is not None
            found = re.search(r"Serving .* at (\S+)\n", self.log)
            assert found or not has_ended, self.log
            return found

        self.url = wait_until(announced, "the server to start", patience)[1]

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def socket(self):
        if self.url.startswith("unix:"):
            sock = socket.socket(socket.AF_UNIX)
            sock.settimeout(PATIENCE)
            sock.connect(self.url.removeprefix("unix:"))
            return sock
        sock = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        return self.tls.wrap_socket(sock, server_hostname="127.0.0.1") if self.tls else sock

    def send(self, method, path, body=None, headers=None):
        """Returns the connection, whose reply has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = self.socket()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        kind = {} if body is None else {"Content-Type": "application/json"}
        connection.request(method, path, data, kind | self.headers | (headers or {}))
        return connection

    def request(self, method, path, body=None, headers=None):
        with contextlib.closing(self.send(method, path, body, headers)) as connection:
            return Reply.read(connection.getresponse())

    def get(self, path, **headers):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, **headers):
        return self.request("POST", path, body, headers)

    def start(self, **fields):
        """Sends a completion request, and returns its connection."""
        return self.send("POST", "/v1/completions", {"model": "tiny", "temperature": 0, **fields})

    def complete(self, **fields):
        with contextlib.closing(self.start(**{"prompt": "Hello", **fields})) as connection:
            return Reply.read(connection.getresponse())

    def chat(self, content="Hello", **fields):
        body = {"model": "tiny", "temperature": 0, "max_tokens": 8}
        body["messages"] = [{"role": "user", "content": content}]
        return self.post("/v1/chat/completions", body | fields)

    def samples(self, prefix=""):
        """Those whose names begin so. Parsing all takes longer than most requests."""
        lines = self.get("/metrics").body.decode().split("\n")
        text = "\n".join(line for line in lines if line.startswith(prefix))
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        found = [
            sample.value
            for sample in self.samples(name)
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"there is no {name} with {labels}"
        return sum(found)

    def wait_until_idle(self):
        """No request is open and no block is referenced."""
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        gauges += ("vllm:kv_cache_usage_perc",)
        wait_until(
            lambda: not any(each.value for each in self.samples(gauges) if each.name in gauges),
            "the server to be idle",
        )

    @contextlib.contextmanager
    def paused(self):
        """The engine takes requests, and runs none until the block ends."""
        assert self.post("/sleep?level=0&mode=keep").json == {"is_sleeping": True}
        try:
            yield
        finally:
            assert self.post("/wake_up").json == {"is_sleeping": False}

    @contextlib.contextmanager
    def also_serving(self, model, name, **settings):
        reply = self.post(
            "/v1/models", {"model": str(model), "served_model_name": name, **settings}
        )
        assert reply.status == 200, reply.body
        try:
            yield
        finally:
            assert self.request("DELETE", f"/v1/models/{name}").status == 200

    def wait_for_exit(self):
        """Returns the server's status, once its engine has gone too."""
        status = self.process.wait(PATIENCE)
        wait_until(lambda: has_ended(self.engine), "the engine to end")
        return status


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def text_of(chunks, index=0):
    """The joined text of one choice of a completion or chat stream."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(
        choice["text"] if "text" in choice else choice["delta"]["content"]
        for choice in choices
        if choice["index"] == index
    )

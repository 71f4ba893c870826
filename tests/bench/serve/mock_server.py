"""A scripted OpenAI-style server on loopback, which shares no code with the client under test."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "mock"


def event(payload) -> bytes:
    return b"data: " + json.dumps(payload).encode() + b"\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if not self._is_authorized():
            return
        if self.path in self.server.pages:
            self.send_whole(200, self.server.pages[self.path])
        else:
            self.send_whole(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])) or "null")
        if not self._is_authorized():
            return
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.bodies.append(body)
            self.server.paths.append(self.path)
            self.server.headers.append(self.headers)
        if body is None:
            self.send_whole(200, {})
        else:
            self.server.script(self, body, number)

    def answer(self, body, number=0, usage=True):
        """Gives the tokens that were asked for. Every word of the prompt counts as a token."""
        chat = "messages" in body
        prompt = " ".join(m["content"] for m in body["messages"]) if chat else body["prompt"]
        count = body["max_completion_tokens" if chat else "max_tokens"]
        tokens = [f" r{number}t{index}" for index in range(count)]
        counts = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
        if not body["stream"]:
            text = "".join(tokens)
            choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            self.send_whole(200, {"choices": [choice], "usage": counts if usage else None})
            return
        choices = [{"delta": {"content": token}} if chat else {"text": token} for token in tokens]
        choices[-1]["finish_reason"] = "length"
        events = [event({"choices": [choice]}) for choice in choices]
        if usage:
            events.append(event({"choices": [], "usage": counts}))
        self.send_stream([*events, b"data: [DONE]\n\n"])

    def send_whole(self, status, payload):
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_stream(self, pieces, complete=True):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if complete:
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.close_connection = True

    def _is_authorized(self):
        key = self.server.api_key
        if key and self.headers["authorization"] != f"Bearer {key}":
            self.send_whole(401, {"error": {"message": "Wrong key."}})
            return False
        return True


class MockServer(ThreadingHTTPServer):
    """`script(handler, body, number)` answers each request; tests replace it."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = Handler.answer
        self.api_key = None
        self.pages = {"/v1/models": {"data": [{"id": MODEL, "max_model_len": 4096}]}}
        self.lock = threading.Lock()
        self.bodies, self.paths, self.headers = [], [], []

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

"""A host of images on loopback, which remembers what it was asked for."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.pictures import picture, saved

IMAGE = saved(picture())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, route, argument = (*self.path.split("/", 2), "")[:3]
        with contextlib.suppress(ConnectionError):
            getattr(self, f"_{route}", self._missing)(unquote(argument))

    def log_message(self, *_):
        pass

    def _head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _image(self, _):
        self._head(200, content_length=len(IMAGE))
        self.wfile.write(IMAGE)

    def _to(self, location):
        self._head(302, location=location)

    def _loop(self, _):
        self._head(307, location="/loop")

    def _endless(self, _):
        self._head(200)
        while not self.server.is_over.is_set():
            self.wfile.write(bytes(2**16))

    def _huge(self, _):
        self._head(200, content_length=2**40)

    def _dripping(self, _):
        self._head(200)
        while not self.server.is_over.wait(0.02):
            self.wfile.write(b"x")

    def _held(self, _):
        self.server.may_answer.wait()
        self._image(_)

    def _missing(self, _):
        self._head(404)


@contextlib.contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.paths, host.url = [], f"http://127.0.0.1:{host.server_port}"
        host.is_over, host.may_answer = threading.Event(), threading.Event()
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.is_over.set()
            host.may_answer.set()
            host.shutdown()

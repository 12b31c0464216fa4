"""Takes the examples out of a page of the manual, and stands in for the HTTP API that they call."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def file_name(block):
    """A Python block names its file in its first line."""
    named = re.match(r"# ([\w/]+\.py)\n", block)
    assert named, f"this block does not name its file, so no test can run it:\n{block}"
    return named[1]


class Request(NamedTuple):
    path: str
    headers: dict
    json: object


class Reply(NamedTuple):
    status: int = 200
    body: object = ""
    headers: tuple = ()


class Api(contextlib.AbstractContextManager):
    """Keeps the requests that it gets. Set `answer` to a function from a `Request` to a `Reply`, or None to hang up."""

    def __init__(self):
        self.requests, self.answer = [], lambda request: Reply()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.path, dict(self.headers), json.loads(sent or "null"))
        self.server.api.requests.append(request)
        if reply := self.server.api.answer(request):
            self.send_response(reply.status)
            for header in reply.headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass

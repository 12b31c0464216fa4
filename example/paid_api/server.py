"""A stand-in for a paid API, on loopback. It enforces its quotas, answers 429, and keeps a log. It knows no locks."""

import contextlib
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

REQUESTS_A_MINUTE, TOKENS_A_MINUTE, AT_ONCE = 60, 20_000, 5
RETRY_AFTER = 3


class Entry(NamedTuple):
    at: float
    tenant: str
    tokens: int
    refusal: str | None
    """The quota that the request would have exceeded, or "overload" for a 429 that no caller could have foreseen."""


class Api(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.log = []
        self.is_overloaded = False
        """Set this to have the next request refused."""
        self._running = 0
        self._mutex = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def served(self, since=0, tenant=None):
        return [each for each in self.log if not each.refusal and each.at > since and tenant in (None, each.tenant)]

    def admit(self, tenant, tokens):
        with self._mutex:
            recent = self.served(since=(now := time.monotonic()) - 60)
            exceeded = {
                "overload": self.is_overloaded,
                "requests": len(recent) >= REQUESTS_A_MINUTE,
                "tokens": sum(each.tokens for each in recent) + tokens > TOKENS_A_MINUTE,
                "concurrency": self._running >= AT_ONCE,
            }
            refusal = next((quota for quota, is_exceeded in exceeded.items() if is_exceeded), None)
            self.log.append(Entry(now, tenant, tokens, refusal))
            self.is_overloaded = False
            self._running += not refusal
        return not refusal

    def work(self):
        time.sleep(random.uniform(0.2, 1.5))
        with self._mutex:
            self._running -= 1


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = len(request["prompt"]) // 4 + random.randint(10, request["max_tokens"] - 10)
        if self.server.admit(request["user"], tokens):
            self.server.work()
            self._reply(200, {"text": "A short answer.", "usage": {"total_tokens": tokens}})
        else:
            self._reply(429, {"error": "Too many requests"}, {"Retry-After": RETRY_AFTER})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        # The worker may have been stopped meanwhile.
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        """`Api.log` has all that matters."""

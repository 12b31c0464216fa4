"""A loopback proxy that misbehaves on demand."""

import contextlib
import re
import select
import socket
import threading
import time

from tests.support.processes import free_port


class Proxy(contextlib.AbstractContextManager):
    """Stands between `url` and its clients, which use `self.url`.

    `mode` is "pass", "refuse" (new connections are closed at once), or "silent" (nothing is passed either way).
    `latency` is how many seconds to add to each round trip.
    """

    def __init__(self, url, latency=0):
        self._latency = latency
        self._target = int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])
        self._listener = socket.create_server(("127.0.0.1", port := free_port()), backlog=512)
        self.url = url.replace(f":{self._target}", f":{port}")
        self.mode = "pass"
        self.requests = []
        """What clients sent, one item for each round trip, while `recording` is set."""
        self.recording = False
        self.lose_reply_to = None
        """A pattern. The next request that matches is passed on, and then its connection is cut."""
        self.stall_at = None
        """A pattern. The next connection to send it goes silent for good."""
        self._clients = set()
        self._is_open = True
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __exit__(self, *_):
        self._is_open = False
        self._acceptor.join()
        self.cut()

    def cut(self):
        for client in self._clients.copy():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def break_link(self):
        self.mode = "refuse"
        self.cut()

    def mend(self):
        # A connection that has lost bytes cannot go on.
        if self.mode == "silent":
            self.cut()
        self.mode = "pass"

    def _accept(self):
        with self._listener:
            while self._is_open:
                if select.select([self._listener], [], [], 0.2)[0]:
                    threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with contextlib.suppress(OSError), client:
            if self.mode != "refuse":
                with socket.create_connection(("127.0.0.1", self._target)) as server:
                    self._relay(client, server)
        self._clients.discard(client)

    def _relay(self, client, server):
        poller = select.poll()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(end, select.POLLIN)
        doomed = stalled = False
        while self._is_open:
            for descriptor, _ in poller.poll(200):
                source, sink = (client, server) if descriptor == client.fileno() else (server, client)
                if not (data := source.recv(1 << 16)) or (source is server and doomed):
                    return
                if source is client:
                    if self._latency:
                        time.sleep(self._latency)
                    if self.recording:
                        self.requests.append(data)
                    doomed = doomed or self._takes("lose_reply_to", data)
                    stalled = stalled or self._takes("stall_at", data)
                stalled = stalled or self.mode == "silent"
                if not stalled:
                    sink.sendall(data)

    def _takes(self, name, data):
        if (pattern := getattr(self, name)) is None or not re.search(pattern, data):
            return False
        setattr(self, name, None)
        return True


WRITE = rb"INSERT|UPDATE|EVALSHA\r\n[\s\S]*\r\n(\d+ \d+ \d+ \d+ |\d{16}\r\n\$)"
"""Matches a swap or an edit, in SQL and in Redis."""

"""Servers that stand in front of others, or beside them."""

import contextlib

from tests.support.processes import free_port, wait_for
from tests.support.servers import Redis, Server, find


class TlsRedis(Redis):
    """Speaks only TLS, with a certificate from a private CA."""

    def prepare(self):
        openssl = find("openssl", "apt install openssl")
        new = [openssl, "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2]
        self.run(*new, "-subj", "/CN=ca", "-addext", "keyUsage=keyCertSign", "-keyout", "ca.key", "-out", "ca.crt")
        leaf = ["-subj", "/CN=redis", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:false"]
        self.run(*new, *leaf, "-CA", "ca.crt", "-CAkey", "ca.key", "-keyout", "redis.key", "-out", "redis.crt")
        self.ca = str(self.folder / "ca.crt")
        files = ["--tls-cert-file", "redis.crt", "--tls-key-file", "redis.key", "--tls-auth-clients", "no"]
        self.arguments += ("--port", 0, "--tls-port", self.port, *files)

    ping = Server.ping


class Sentinel(Redis):
    def __init__(self, master, password):
        super().__init__()
        (self.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
            f'sentinel auth-pass main "{password}"\nsentinel down-after-milliseconds main 2000\n'
            "sentinel failover-timeout main 5000\n"
        )

    def command(self):
        return [self.binary(), self.folder / "sentinel.conf", "--sentinel"]


@contextlib.contextmanager
def redis_cluster():
    with contextlib.ExitStack() as stack:
        ports = [free_port() for _ in range(3)]
        nodes = [stack.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", port)) for port in ports]
        for number, node in enumerate(nodes):
            slots = (number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
            node.client().execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client().execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, ports[0])
        wait_for(lambda: all(b"cluster_state:ok" in node.client().execute_command("CLUSTER", "INFO") for node in nodes))
        yield nodes


class PgBouncer(Server):
    unprivileged = True

    def __init__(self, postgresql):
        super().__init__()
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgresql.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 2\n"
        )

    def command(self):
        return [find("pgbouncer", "apt install pgbouncer"), "pgbouncer.ini"]

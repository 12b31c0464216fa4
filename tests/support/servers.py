"""Real servers on loopback, started from the binaries that are found."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import redis
import sqlalchemy as sa

from tests.support.processes import Process, free_port, wait_for

SQL_SERVERS = ["mysql", "mariadb", "postgresql"]
REAL_STORES = ["redis", *SQL_SERVERS, "sqlite"]

PASSWORD = "hunter2@:/?#;% é&"
"""It has every character that means something in a URL."""
QUOTED = quote(PASSWORD, safe="")

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "celery-dblock")
_numbers = itertools.count(1)


class MissingServer(Exception):
    pass


def find(name, remedy, unless_version_has=None):
    places = [*glob.glob(f"{_CACHE}/*/bin"), "/usr/lib/rabbitmq/bin", *os.get_exec_path(), "/usr/sbin"]
    for place in [*places, *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]:
        if (path := shutil.which(name, path=place)) and not (
            unless_version_has and unless_version_has in subprocess.check_output([path, "--version"], text=True)
        ):
            return Path(path)
    raise MissingServer(f"{name} is not installed: {remedy}")


def _conda(package):
    return f"micromamba create --prefix {_CACHE}/{package.split('-')[0]} --channel conda-forge {package}"


def _fast_place():
    """Memory, if there is plenty: a database spends most of its first start waiting for the disk."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8 << 30 else None


class Server:
    unprivileged = False
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dblock-", dir=_fast_place()))
        self.port = free_port()
        self.process = None
        self.options = {"cwd": self.folder}
        if self.unprivileged and os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
            self.options["user"] = "nobody"

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def run(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self.process = Process(self.command(), self.folder / "log", **self.options)

        def answers():
            assert self.process.is_alive, self.process.log
            with contextlib.suppress(OSError, redis.RedisError, sa.exc.DBAPIError):
                self.ping()
                return True
            return False

        wait_for(answers, f"{type(self).__name__} to start", timeout=120)

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=1).close()

    def stop(self):
        """Shut down cleanly, keeping the data."""
        self.process.popen.send_signal(self.stop_signal)
        self.process.popen.wait(60)

    def restart(self):
        self.stop()
        self.start()


class Redis(Server):
    def __init__(self, *arguments):
        super().__init__()
        self.arguments = arguments
        self._databases = itertools.count()

    def binary(self):
        return find("redis-server", "apt install redis-server")

    def command(self):
        # It saves only when it is shut down.
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder]
        return [self.binary(), *place, "--databases", 1000, "--save", 86400, 1, *self.arguments]

    def client(self, **options):
        return redis.Redis.from_url(f"redis://127.0.0.1:{self.port}", protocol=2, **options)

    def ping(self):
        with contextlib.suppress(redis.AuthenticationError):
            self.client().ping()

    def new_url(self):
        return f"redis://127.0.0.1:{self.port}/{next(self._databases)}"


class Valkey(Redis):
    def binary(self):
        return find("valkey-server", _conda("valkey-server"))


class SqlServer(Server):
    def url(self, database):
        return f"{self.scheme}@127.0.0.1:{self.port}/{database}"

    def execute(self, *statements, database=None):
        engine = sa.create_engine(self.url(database or self.home), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            results = [connection.execute(sa.text(statement)) for statement in statements]
            return results[-1].all() if results[-1].returns_rows else None

    def ping(self):
        self.execute("SELECT 1")

    def new_url(self):
        self.execute(f"CREATE DATABASE {(name := f'test_{next(_numbers)}')}")
        return self.url(name)


class MySQL(SqlServer):
    scheme, home = "mysql+pymysql://root", "mysql"
    own_arguments = ("--mysqlx=OFF", "--sync-binlog=0")
    # On a busy disk, the syncs of a CREATE TABLE can outlast the store's timeout. Only a crash of the host needs them.
    no_syncs = ("--innodb-flush-method=nosync",)

    def binary(self):
        return find("mysqld", _conda("mysql-server=8.4"), unless_version_has="MariaDB")

    def common(self):
        user = ["--user=root"] if os.geteuid() == 0 else []
        return ["--no-defaults", f"--datadir={self.folder}/data", *user, *self.no_syncs]

    def prepare(self):
        self.run(self.binary(), *self.common(), f"--tmpdir={self.folder}", "--initialize-insecure")

    def command(self):
        place = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
        tuning = ["--max-connections=500", "--innodb-flush-log-at-trx-commit=2", "--performance-schema=OFF"]
        logs = ["--log-bin=binlog", "--server-id=1", f"--tmpdir={self.folder}"]
        return [self.binary(), *self.common(), *place, *tuning, *logs, *self.own_arguments]


class MariaDB(MySQL):
    own_arguments = ("--character-set-server=utf8mb4",)
    no_syncs = (*MySQL.no_syncs, "--debug-no-sync")

    def binary(self):
        return find("mariadbd", "apt install mariadb-server")

    def prepare(self):
        install = find("mariadb-install-db", "apt install mariadb-server")
        self.run(
            install,
            *self.common(),
            f"--tmpdir={self.folder}",
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        )


class PostgreSQL(SqlServer):
    scheme, home = "postgresql+psycopg://postgres", "postgres"
    unprivileged = True
    stop_signal = signal.SIGINT

    def prepare(self):
        self.run(
            find("initdb", "apt install postgresql"),
            "-D",
            "data",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        )
        rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (self.folder / "data/pg_hba.conf").write_text(rules)

    def command(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300", "fsync=off"]
        # A server that is killed leaves its shared memory behind, unless that is in its own folder.
        settings.append("dynamic_shared_memory_type=mmap")
        return [
            find("postgres", "apt install postgresql"),
            "-D",
            "data",
            "-p",
            self.port,
            *(f"-c{s}" for s in settings),
        ]

    def __exit__(self, *_):
        if self.process and self.process.is_alive:
            self.stop()
        super().__exit__()


class SQLite(contextlib.AbstractContextManager):
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dblock-"))

    def __exit__(self, *_):
        shutil.rmtree(self.folder, ignore_errors=True)

    def new_url(self):
        return f"sqlite:///{self.folder}/{next(_numbers)}.db"


class RabbitMQ(Server):
    def prepare(self):
        self.binary = find("rabbitmq-server", "apt install rabbitmq-server")
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.default = 127.0.0.1:{self.port}\n")
        (self.folder / "plugins").write_text("[].")
        # Erlang would start a name server of its own, which would outlive us.
        epmd_port = free_port()
        epmd = [find("epmd", "apt install rabbitmq-server"), "-address", "127.0.0.1", "-port", epmd_port]
        self.epmd = Process(epmd, self.folder / "epmd.log")
        self.options["env"] = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }

    def command(self):
        return [self.binary]

    def control(self, *arguments):
        self.run(self.binary.with_name("rabbitmqctl"), *arguments)

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("logs/*.log"))

    def new_url(self):
        """Projects share the virtual host, and each has its own queue."""
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def __exit__(self, *_):
        super().__exit__()
        if hasattr(self, "epmd"):
            self.epmd.kill()


class Moto(Server):
    def command(self):
        return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", self.port]


KINDS = {
    "redis": Redis,
    "valkey": Valkey,
    "mysql": MySQL,
    "mariadb": MariaDB,
    "postgresql": PostgreSQL,
    "sqlite": SQLite,
    "rabbitmq": RabbitMQ,
}


class Servers(contextlib.ExitStack):
    """Starts each kind of server when it is first asked for."""

    def __init__(self):
        super().__init__()
        self._running = {}

    def __getitem__(self, kind):
        if kind not in self._running:
            self._running[kind] = self.enter_context(KINDS[kind]())
        return self._running[kind]

    def url(self, kind):
        """The URL of an empty database."""
        return "memory://" if kind == "memory" else self[kind].new_url()

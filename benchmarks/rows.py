"""claim_rows beside the usual approaches: a job table (b), and a pool of accounts (c)."""

import random
import statistics
import time

import sqlalchemy as sa

from benchmarks.report import table
from celery_dblock import claim_rows
from example import accounts as pool
from tests.support.racing import race
from tests.support.servers import SQL_SERVERS

SECONDS, ROUNDS = 1, 3
WORK = 0.005

jobs = sa.Table(
    "jobs",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("due", sa.Integer, nullable=False),
    sa.Column("worker", sa.Integer, index=True),
    sa.Index("jobs_next", "priority", "due"),
)
NEXT_JOB = sa.select(jobs).where(jobs.c.due <= 100).order_by(jobs.c.priority, jobs.c.due)


def new_job():
    return {"priority": random.randrange(10), "due": random.randrange(100)}


def do_job(connection, row, work):
    time.sleep(work)
    connection.execute(jobs.insert(), new_job())
    connection.execute(jobs.delete().where(jobs.c.id == row.id))


class Jobs:
    def __init__(self, engine, size=5000):
        jobs.create(engine)
        with engine.begin() as connection:
            connection.execute(jobs.insert(), [new_job() for _ in range(size)])

    def next(self):
        return NEXT_JOB, do_job

    def usual(self, engine, worker):
        """UPDATE ... ORDER BY ... LIMIT 1 marks a job, and a second transaction does it."""
        free = "worker IS NULL AND due <= 100 ORDER BY priority, due LIMIT 1"
        where = f"worker IS NULL AND id = (SELECT id FROM jobs WHERE {free})" if engine.name == "postgresql" else free
        with engine.begin() as connection:
            connection.exec_driver_sql(f"UPDATE jobs SET worker = {worker} WHERE {where}")
        with engine.begin() as connection:
            if row := connection.execute(sa.select(jobs).where(jobs.c.worker == worker)).first():
                do_job(connection, row, WORK)
            return row is not None


class Accounts:
    def __init__(self, engine, size=0):
        pool.metadata.create_all(engine)
        with engine.begin() as connection:
            connection.execute(pool.accounts.insert(), [{"id": n, "last_used": n} for n in range(1, 3001)])
            for job in range(size // 500):
                used = sa.select(sa.literal(job), pool.accounts.c.id).where(pool.accounts.c.id % 6 == job % 6)
                connection.execute(pool.uses.insert().from_select(["job", "account"], used))
        self.jobs = size // 500 or 3000

    def next(self):
        job = random.randrange(self.jobs)

        def use(connection, row, work):
            time.sleep(work)
            pool.record_use(connection, row.id, job)

        return pool.unused_for(job), use

    def usual(self, engine, worker):
        """Under table locks an account is chosen and marked as just used. The work follows."""
        query, use = self.next()
        with engine.connect() as connection:
            mysql = engine.name != "postgresql"
            connection.exec_driver_sql(
                "LOCK TABLES accounts WRITE, uses WRITE" if mysql else "LOCK TABLE accounts, uses"
            )
            use(connection, connection.execute(query.limit(1)).one(), 0)
            connection.commit()
            if mysql:
                connection.exec_driver_sql("UNLOCK TABLES")
        time.sleep(WORK)
        return True


def ours(situation, engine, worker, work=WORK):
    query, handle = situation.next()
    with claim_rows(engine, query) as claim:
        for row in claim.rows:
            handle(claim.connection, row, work)
        return bool(claim.rows)


def bare(situation, engine, worker):
    query, handle = situation.next()
    with engine.begin() as connection:
        if row := connection.execute(query.limit(1).with_for_update(skip_locked=True)).first():
            handle(connection, row, WORK)
        return row is not None


METHODS = {"claim_rows": ours, "bare SKIP LOCKED": bare, "usual": lambda situation, *rest: situation.usual(*rest)}


def prepare(servers, kind, situation, *size):
    engine = sa.create_engine(servers.url(kind))
    made = situation(engine, *size)
    with engine.begin() as connection:
        for name in sa.inspect(connection).get_table_names():
            connection.exec_driver_sql(f"ANALYZE {name}" if kind == "postgresql" else f"ANALYZE TABLE {name}").close()
    engine.dispose()
    return made, engine


def speed(servers, kind, situation, workers):
    """For each method, its claims a second in each round, and its errors. The same processes take turns at them all."""
    tables = [prepare(servers, kind, situation) for _ in METHODS]

    def work(worker, barrier):
        counts = []
        for method, (made, engine) in list(zip(METHODS.values(), tables, strict=True)) * ROUNDS:
            ours(made, engine, worker)
            barrier.wait()
            claims, errors, until = 0, 0, time.monotonic() + SECONDS
            while time.monotonic() < until:
                try:
                    claims += method(made, engine, worker) and time.monotonic() < until
                except sa.exc.DBAPIError:
                    errors += 1
            counts.append((claims, errors))
            barrier.wait()
        return counts

    totals = [tuple(map(sum, zip(*turn, strict=True))) for turn in zip(*race(workers, work), strict=True)]
    turns = [totals[number :: len(METHODS)] for number in range(len(METHODS))]
    return [([claims / SECONDS for claims, _ in each], sum(errors for _, errors in each)) for each in turns]


def speeds(servers):
    for situation in (Jobs, Accounts):
        for kind in SQL_SERVERS:
            for workers in (1, 10, 50):
                results = speed(servers, kind, situation, workers)
                ratio = statistics.median(a / b for a, b in zip(results[0][0], results[1][0], strict=True))
                figures = (f"{statistics.median(claims):.0f}" for claims, _ in results)
                errors = ", ".join(str(errors) for _, errors in results)
                yield situation.__name__, kind, workers, *figures, f"{ratio:.2f}", errors


def growth(servers):
    for situation, size in ((Jobs, 200_000), (Accounts, 1_000_000)):
        for kind in SQL_SERVERS:
            tables, times = [prepare(servers, kind, situation, n) for n in (size // 10, size)], ([], [])
            for _ in range(300):
                for (made, engine), own in zip(tables, times, strict=True):
                    began = time.perf_counter()
                    assert ours(made, engine, 0, work=0)
                    own.append(time.perf_counter() - began)
            small, large = map(statistics.median, times)
            yield situation.__name__, kind, f"{size:,}", f"{large * 1000:.1f} ms", f"{large / small:.2f}"


def main(servers):
    headings = ["Table", "Database", "Workers", *METHODS, "Share of bare", "Errors of each"]
    table("Claims a second", headings, speeds(servers))
    table("A claim in a large table", ["Table", "Database", "Rows", "Time", "Times that at a tenth"], growth(servers))

"""claim_rows on real databases."""

import contextlib
import itertools
import multiprocessing
import random
import re
import time
import uuid

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from celery_dblock import ConfigurationError, claim_rows
from tests.support.processes import wait_for
from tests.support.racing import race
from tests.support.servers import SQL_SERVERS

metadata = sa.MetaData()
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("priority", sa.Integer, nullable=False, default=0),
    sa.Column("done", sa.Integer, nullable=False, default=0),
)
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("account", sa.Integer),
    sa.Column("job", sa.Integer),
    sa.Index("by_job", "job", "account"),
)
pending = sa.select(jobs).where(jobs.c.done == 0).order_by(jobs.c.priority, jobs.c.id)

on_servers = pytest.mark.parametrize("engine", SQL_SERVERS, indirect=True)
everywhere = pytest.mark.parametrize("engine", [*SQL_SERVERS, "sqlite"], indirect=True)


@pytest.fixture
def engine(request, servers):
    engine = sa.create_engine(servers.url(request.param), max_overflow=100)
    metadata.create_all(engine)
    yield engine
    engine.dispose()


def run(engine, statement, values=None):
    with engine.begin() as connection:
        result = connection.execute(statement, values)
        return result.all() if result.returns_rows else None


def fill(engine, count):
    """Jobs in an order of priority that no index has. Returns their ids in that order."""
    priorities = random.Random(1).sample(range(count), count)
    run(engine, jobs.insert(), [{"priority": priority} for priority in priorities])
    return [row.id for row in run(engine, pending)]


def finish(claim):
    claim.connection.execute(
        jobs.update().where(jobs.c.id.in_([row.id for row in claim.rows])).values(done=jobs.c.done + 1)
    )


def workers(count, engine, work):
    def run_forked(number, barrier):
        engine.dispose(close=False)
        return work(number, barrier)

    return race(count, run_forked)


@everywhere
def test_fifty_processes_handle_each_row_once(engine):
    fill(engine, 300)

    def work(number, _):
        for _ in range(301):
            with claim_rows(engine, pending, limit=1 + number % 3) as claim:
                if not claim.rows:
                    return
                finish(claim)

    workers(10 if engine.dialect.name == "sqlite" else 50, engine, work)
    assert run(engine, sa.select(jobs.c.done).distinct()) == [(1,)]


@on_servers
def test_fifty_processes_hold_the_fifty_last_rows_at_once(engine):
    ids = fill(engine, 50)

    def work(_, barrier):
        with claim_rows(engine, pending) as claim:
            barrier.wait()
            return [row.id for row in claim.rows]

    assert sorted(itertools.chain(*workers(50, engine, work))) == sorted(ids)


@pytest.mark.oldest
@on_servers
def test_claims_keep_the_order_past_any_number_of_held_rows(engine):
    ids, claimed = fill(engine, 200), []
    with contextlib.ExitStack() as stack:
        for limit in (1, 70, 2, 100, 1, 50, 1):
            claimed.append([row.id for row in stack.enter_context(claim_rows(engine, pending, limit)).rows])
    assert [len(rows) for rows in claimed] == [1, 70, 2, 100, 1, 26, 0]
    assert list(itertools.chain(*claimed)) == ids


@pytest.mark.parametrize("engine", ["mysql", "mariadb"], indirect=True)
def test_a_claim_beside_others_takes_four_statements_and_leaves_no_named_lock(engine):
    order, statements = fill(engine, 10), []
    sa.event.listen(engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    with contextlib.ExitStack() as others:
        for _ in range(5):
            others.enter_context(claim_rows(engine, pending))
        statements.clear()
        with contextlib.suppress(ZeroDivisionError), claim_rows(engine, pending) as claim:
            raise ZeroDivisionError
        assert ([row.id for row in claim.rows], len(statements)) == ([order[5]], 4)
    [name] = re.findall(r"RELEASE_LOCK\('(\w+)'", statements[3])
    assert run(engine, sa.select(sa.func.is_free_lock(name))) == [(1,)]


@on_servers
@pytest.mark.parametrize("held", [1, 5])
def test_a_claim_passes_over_rows_that_something_else_has_locked(engine, held):
    order = fill(engine, 10)
    with engine.begin() as other:
        for key in order[:held]:
            other.execute(jobs.update().where(jobs.c.id == key).values(done=0))
        with claim_rows(engine, pending) as claim:
            assert [row.id for row in claim.rows] == [order[held]]


@on_servers
def test_a_query_that_mysql_would_refuse_as_a_subquery_still_claims(engine):
    order = fill(engine, 3)
    with claim_rows(engine, sa.select(jobs.c.id.label("id")).order_by(jobs.c.priority)) as claim:
        assert claim.rows == [(order[0],)]


@everywhere
def test_a_killed_worker_frees_its_row_and_another_finishes_it(engine):
    fill(engine, 1)
    context = multiprocessing.get_context("fork")
    holding = context.Event()

    def hold():
        engine.dispose(close=False)
        with claim_rows(engine, pending) as claim:
            finish(claim)
            holding.set()
            time.sleep(120)

    def take():
        with claim_rows(engine, pending) as claim:
            finish(claim)
            return claim.rows

    engine.dispose()
    (doomed := context.Process(target=hold)).start()
    try:
        assert holding.wait(60)
    finally:
        doomed.kill()
        doomed.join()
    wait_for(take)
    assert run(engine, sa.select(jobs.c.done)) == [(1,)]


@everywhere
@pytest.mark.parametrize("level", [None, "AUTOCOMMIT", "SERIALIZABLE"])
def test_an_error_in_the_block_rolls_back_and_is_raised(engine, level):
    fill(engine, 2)
    chosen = sa.create_engine(engine.url, isolation_level=level, poolclass=sa.NullPool) if level else engine
    with pytest.raises(ZeroDivisionError), claim_rows(chosen, pending) as claim:
        finish(claim)
        raise ZeroDivisionError
    assert len(run(engine, pending)) == 2


@on_servers
def test_jobs_that_insert_and_delete_jobs_raise_nothing_and_replicate_safely(engine):
    fill(engine, 60)
    sa.Index("by_priority", sa.Table("jobs", sa.MetaData(), autoload_with=engine).c.priority).create(engine)
    is_mysql = engine.dialect.name == "mysql"
    if is_mysql:
        engine.dispose()
        sa.event.listen(engine, "connect", lambda link, _: link.query("SET SESSION binlog_format = 'STATEMENT'"))

    def work(*_):
        handled = 0
        for _ in range(1000):
            with claim_rows(engine, sa.select(jobs).order_by(jobs.c.priority)) as claim:
                if not claim.rows:
                    return handled
                [row] = claim.rows
                for child in range(2 if row.done < 2 else 0):
                    claim.connection.execute(jobs.insert().values(priority=row.id % 7 + child, done=row.done + 1))
                claim.connection.execute(jobs.delete().where(jobs.c.id == row.id))
                assert not is_mysql or claim.connection.exec_driver_sql("SHOW WARNINGS").all() == []
            handled += 1
        return handled

    assert sum(workers(20, engine, work)) == 60 * 7
    assert run(engine, sa.select(jobs)) == []


@on_servers
def test_no_account_is_held_twice_at_once_or_used_twice_for_a_job(engine):
    fill(engine, 20)
    accounts, held = jobs, multiprocessing.get_context("fork").Array("i", 21)

    def work(number, _):
        job = number % 4
        used = sa.exists().where(uses.c.account == accounts.c.id, uses.c.job == job)
        unused = sa.select(accounts.c.id).where(~used).order_by(accounts.c.priority)
        for _ in range(2000):
            with claim_rows(engine, unused) as claim:
                for account in claim.rows:
                    with held.get_lock():
                        assert not held[account.id]
                        held[account.id] = 1
                    # The account's own row is not changed, so only the subquery can tell that it was used.
                    claim.connection.execute(uses.insert().values(account=account.id, job=job))
                    time.sleep(0.005)
                    held[account.id] = 0
            if not run(engine, unused):
                return

    workers(24, engine, work)
    assert sorted(run(engine, sa.select(uses))) == list(itertools.product(range(1, 21), range(4)))


@on_servers
def test_a_query_may_have_text_conditions_labels_and_parameters(engine):
    ids = fill(engine, 4)
    query = sa.select(jobs.c.id, (0 - jobs.c.priority).label("score")).order_by(sa.desc("score"))
    query = query.where(sa.text("done = :wanted OR done = 7")).params(wanted=0)
    with claim_rows(engine, query) as first, claim_rows(engine, query, 2) as second:
        assert [row.id for row in first.rows + second.rows] == ids[:3]


@on_servers
@pytest.mark.oldest
def test_an_or_in_any_kind_of_condition_reaches_no_row_beyond_the_claim(engine):
    ids, label = fill(engine, 4), sa.literal_column("done = 0 OR done = 7").label("is_open")
    lambdas = [lambda: sa.or_(jobs.c.done == 0, jobs.c.done == 7), lambda: sa.text("done = 0 OR done = 7")]
    for condition in [*lambdas, label]:
        query = sa.select(jobs.c.id, label).where(condition).order_by(jobs.c.priority)
        with claim_rows(engine, query) as first, claim_rows(engine, query.where(jobs.c.id != ids[1]), 2) as second:
            assert [(row.id, row.is_open) for row in first.rows + second.rows] == [(ids[n], 1) for n in (0, 2, 3)]


@pytest.mark.oldest
def test_a_condition_may_be_repeated_and_selected(servers):
    metadata.create_all(engine := sa.create_engine(servers.url("sqlite"), poolclass=sa.NullPool))
    fill(engine, 1)
    size = sa.func.abs(jobs.c.id)
    query = sa.select(size).where(size, size)
    with claim_rows(engine, query) as claim:
        assert [row._asdict() for row in claim.rows] == [{"abs_1": 1}]


class Base(orm.DeclarativeBase):
    pass


class Parcel(Base):
    __tablename__ = "parcels"
    depot = orm.mapped_column(
        sa.String(20).with_variant(sa.String(20, collation="latin1_bin"), "mysql"), primary_key=True
    )
    code = orm.mapped_column(sa.Uuid, primary_key=True)
    weight = orm.mapped_column(sa.Integer)


@pytest.mark.oldest
@on_servers
def test_an_orm_select_can_claim_rows_with_a_composite_key_of_text_and_uuid(engine):
    Base.metadata.create_all(engine)
    run(engine, sa.insert(Parcel), [{"depot": f"d'é%{n % 2}", "code": uuid.uuid4(), "weight": n} for n in range(6)])
    lightest = sa.select(sa.func.min(Parcel.weight)).scalar_subquery().correlate(None)
    query = sa.select(Parcel).where(Parcel.weight > lightest).order_by(Parcel.weight.desc())
    with claim_rows(engine, query, 2) as first, claim_rows(engine, query, 2) as second:  # noqa: SIM117
        with claim_rows(engine, query.with_only_columns(Parcel.weight), 2) as third:
            assert [[row.weight for row in claim.rows] for claim in (first, second, third)] == [[5, 4], [3, 2], [1]]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (sa.select(uses), "no primary key"),
        (sa.select(sa.func.count(jobs.c.id) + 1), "aggregate"),
        (sa.select(jobs.c.done).group_by(jobs.c.done), "GROUP BY"),
        (sa.select(jobs).distinct(), "DISTINCT"),
        (sa.select(jobs).group_by(jobs), "GROUP BY"),
        (sa.select(jobs).group_by(lambda: jobs.c.id), "GROUP BY"),
        (sa.select(jobs).having(lambda: jobs.c.id > 1), "GROUP BY"),
        (sa.select(jobs).having(jobs.c.id > 1), "GROUP BY"),
        (sa.select(jobs).where(jobs.c.id > 1).group_by(jobs.c.id), "GROUP BY"),
        (sa.select(jobs).where(sa.text("id > 1")).group_by("id"), "GROUP BY"),
        (sa.select(jobs).limit(5), "pass limit="),
        (sa.select(jobs).fetch(5), "pass limit="),
        (sa.select(jobs).offset(5), "OFFSET"),
        (sa.select(jobs).with_for_update(), "FOR UPDATE"),
        (sa.select(jobs).join(uses, uses.c.job == jobs.c.id), "exactly one table"),
        (sa.text("SELECT * FROM jobs"), "Give a select"),
    ],
)
@pytest.mark.oldest
def test_a_query_that_cannot_be_served_gets_a_clear_error(query, cause):
    with pytest.raises(ConfigurationError, match=cause), claim_rows(sa.create_engine("sqlite://"), query):
        pass

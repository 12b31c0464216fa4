"""Workers draw from a pool of accounts: the least recently used first, one holder at a time, and once for each job."""

import os
import time

import sqlalchemy as sa
from celery import Celery

from celery_dblock import claim_rows

app = Celery("accounts", broker=os.environ.get("EXAMPLE_BROKER"))
engine = sa.create_engine(os.environ.get("EXAMPLE_DATABASE", "sqlite:///accounts.sqlite"))

metadata = sa.MetaData()
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("last_used", sa.BigInteger, nullable=False, default=0, index=True),
)
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("job", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("account", sa.Integer, primary_key=True, autoincrement=False),
)


def unused_for(job):
    used = sa.exists().where(uses.c.job == job, uses.c.account == accounts.c.id)
    return sa.select(accounts).where(~used).order_by(accounts.c.last_used)


def record_use(connection, account, job):
    connection.execute(uses.insert().values(job=job, account=account))
    connection.execute(accounts.update().where(accounts.c.id == account).values(last_used=time.time_ns()))


@app.task(bind=True, max_retries=30)
def work_on(self, job):
    with claim_rows(engine, unused_for(job)) as claim:
        for account in claim.rows:
            print(f"job {job} uses account {account.id}")
            record_use(claim.connection, account.id, job)
            return account.id
    # Every account that this job may still use is held right now, or there is none.
    raise self.retry(countdown=1)

"""Workers share a table's unprocessed rows. Run ``celery -A example.outbox worker``, and call `send_pending`."""

import os

import sqlalchemy as sa
from celery import Celery

from celery_dblock import claim_rows

app = Celery("outbox", broker=os.environ.get("EXAMPLE_BROKER"))
engine = sa.create_engine(os.environ.get("EXAMPLE_DATABASE", "sqlite:///outbox.sqlite"))

metadata = sa.MetaData()
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("sent_at", sa.DateTime),
    sa.Index("outbox_unsent", "sent_at", "id"),
)


def send(message):
    print(f"sent {message.text}")


@app.task
def send_pending():
    """Any number of these may run at once. Each returns how many it sent."""
    unsent = sa.select(outbox).where(outbox.c.sent_at.is_(None)).order_by(outbox.c.id)
    sent = 0
    while True:
        with claim_rows(engine, unsent, limit=10) as claim:
            if not claim.rows:
                return sent
            for message in claim.rows:
                send(message)
                claim.connection.execute(outbox.update().where(outbox.c.id == message.id).values(sent_at=sa.func.now()))
        sent += len(claim.rows)

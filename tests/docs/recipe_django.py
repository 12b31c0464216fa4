"""Checks the claims of the Django recipe. Django cannot be unloaded, so this runs in a process of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import django
import pymysql
import pytest
import sqlalchemy as sa
from django.conf import settings
from django.core import mail
from django.db import connection, transaction

from tests.support.processes import wait_for


def set_up(url):
    pymysql.install_as_MySQLdb()
    place = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(
        DATABASES={"default": {"ENGINE": f"django.db.backends.{url.get_backend_name()}", **place}},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend",
        INSTALLED_APPS=["mail"],
    )
    django.setup()


def on_other_connections(function, count=1):
    def run(_):
        try:
            return function()
        finally:
            connection.close()

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def claim_while_another_worker_commits(queryset, commit):
    """Claim with one query, which an advisory lock stalls after it has started and before it locks a row."""

    def claim():
        stalled = queryset.extra(where=["pg_advisory_xact_lock(1)::text = ''"])
        with transaction.atomic():
            return stalled.select_for_update(skip_locked=True, of=["self"]).first()

    def is_stalled():
        cursor.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
        return cursor.fetchall()

    with ThreadPoolExecutor(1) as thread, connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(1)")
        claimed = thread.submit(on_other_connections, claim)
        try:
            wait_for(is_stalled, "the query to start")
            commit()
        finally:
            cursor.execute("SELECT pg_advisory_unlock(1)")
        return claimed.result(60)[0]


def check_recipe():
    from mail.claims import claim_row
    from mail.models import Delivery, Email
    from mail.tasks import send_emails

    with connection.schema_editor() as editor:
        editor.create_model(Email)
        editor.create_model(Delivery)
    emails = [Email.objects.create(address=f"{number}@example.com") for number in range(40)]
    unsent = Email.objects.filter(delivery__isnull=True).order_by("created_at", "pk")

    def claim():
        with claim_row(unsent) as row:
            return row

    # A row that is held is skipped, and an error rolls back and frees it.
    with pytest.raises(ConnectionError), claim_row(unsent) as first:
        assert [first, *on_other_connections(claim)] == emails[:2]
        Delivery.objects.create(email=first)
        raise ConnectionError
    assert on_other_connections(claim) == emails[:1]

    with pytest.raises(RuntimeError, match="durable"), transaction.atomic():
        claim()

    # A row that another worker finishes between steps 1 and 2 is not claimed.
    def finish_first_before_locking(execute, sql, *arguments):
        if "SKIP LOCKED" in sql and not finished:
            finished.extend(on_other_connections(lambda: Delivery.objects.create(email=emails[0])))
        return execute(sql, *arguments)

    finished = []
    with connection.execute_wrapper(finish_first_before_locking):
        assert claim() == emails[1]
    Delivery.objects.all().delete()

    # With one query and an order that no index gives, MySQL leaves nothing for a second worker.
    def claim_in_one_query():
        with transaction.atomic():
            return Email.objects.order_by("created_at", "pk").select_for_update(skip_locked=True).first()

    with transaction.atomic():
        assert claim_in_one_query() == emails[0]
        assert on_other_connections(claim_in_one_query) == [None if connection.vendor == "mysql" else emails[1]]

    if connection.vendor == "postgresql":
        assert claim_while_another_worker_commits(unsent, lambda: Delivery.objects.create(email=emails[0])) == emails[0]
        Delivery.objects.all().delete()

    mail.outbox = []
    # Celery makes a shared task on its first use, which several threads must not do at once.
    send_emails.app.finalize()
    on_other_connections(send_emails.run, count=4)
    assert sorted(message.to[0] for message in mail.outbox) == sorted(email.address for email in emails)
    assert (Delivery.objects.count(), claim()) == (40, None)


if __name__ == "__main__":
    set_up(sa.make_url(sys.argv[1]))
    check_recipe()

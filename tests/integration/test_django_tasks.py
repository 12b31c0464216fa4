"""Locked tasks in a Django project."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.oldest


def test_under_django_the_namespace_shared_task_and_delay_on_commit_work(tmp_path):
    (tmp_path / "site_settings.py").write_text(f"""
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}}
CELERY_BROKER_URL = "memory://"
CELERY_DBLOCK_BACKEND = "sqlite:///{tmp_path}/locks.db"
CELERY_DBLOCK_TTL = "2m"
""")
    script = textwrap.dedent("""
        import os
        os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
        import django
        django.setup()
        from celery import Celery, shared_task, signals
        from celery.contrib.django.task import DjangoTask
        from django.db import transaction
        from celery_dblock import SingletonTask

        app = Celery("site")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        sent = []
        signals.after_task_publish.connect(lambda sender, **_: sent.append(sender), weak=False)

        for name, base in [("ours", SingletonTask), ("mixed", type("Both", (SingletonTask, DjangoTask), {}))]:
            @shared_task(name=name, base=base, bind=True, lock_unique=True)
            def task(self):
                [holder] = self.lock_status().holders
                return (holder.expires - holder.since).total_seconds()

            assert task() == 120
            with transaction.atomic():
                task.delay_on_commit()
                transaction.set_rollback(True)
            with transaction.atomic():
                task.delay_on_commit()
                task.apply_async_on_commit()
                assert name not in sent
        print(*sent)
    """)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("ours mixed\n", "")
    assert (tmp_path / "locks.db").exists()

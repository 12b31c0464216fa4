"""Keeps the demo's cluster busy with tenants and schedules, and serves its dashboard."""

import itertools
import re

from celery_dblock import Locks, Schedules

_BACKLOGS = {"bigcorp": 120, "acme": 25, "initech": 6, "solo": 2}


def run(story):
    """Return when the story is interrupted."""
    from example import tenants

    schedules, cluster = Schedules(tenants.app), story.cluster
    schedules.save("sync-crm", tenants.sync, "5s", args=["crm"])
    schedules.save("report-acme", tenants.report, "0 9 * * mon-fri", timezone="Europe/Paris", args=["acme"])
    schedules.save("report-bigcorp", tenants.report, "8s", timezone="America/New_York", args=["bigcorp"])
    schedules.save("report-solo", tenants.report, "10s", timezone="Asia/Tokyo", args=["solo"])
    schedules.pause("report-solo")

    cluster.start("web", "dblock", "web", "--port", "0")
    url = story.until(lambda: re.search(r"^http://127\S+\n", cluster.log_of("web"), re.MULTILINE))[0].strip()
    story.console.print(f"The dashboard is at {url}", "Press Ctrl-C to stop", sep="\n", soft_wrap=True)

    for second in itertools.count():
        if second % 10 == 0:
            for tenant, wanted in _BACKLOGS.items():
                for _ in range(wanted - Locks(tenants.app).status(f"plan:{tenant}").waiting):
                    tenants.call_api.delay(tenant)
        story.tasks.rebuild_index.delay()
        if story.interrupted.wait(1):
            return

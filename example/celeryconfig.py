import os

broker_url = os.environ.get("EXAMPLE_BROKER", "sqla+sqlite:///broker.sqlite")

# These two lines are all that celery-dblock needs.
dblock_backend = os.environ.get("EXAMPLE_BACKEND", "sqlite:///locks.sqlite")
beat_scheduler = "celery_dblock.beat:Scheduler"

beat_schedule = {"bill": {"task": "example.tasks.bill", "schedule": 2.0, "options": {"dblock_catchup": "all"}}}

# With a broker that it has to poll, Celery otherwise takes ten seconds to report a dead child.
worker_lost_wait = 1

# These keep one run of the demo apart from whatever else uses the same servers.
dblock_namespace = task_default_queue = os.environ.get("EXAMPLE_NAME", "example")

import json
import os
import urllib.error
import urllib.request

from celery import Celery

from celery_dblock import Limit, ThrottledTask

app = Celery("paid_api")
app.config_from_object("example.celeryconfig")
app.conf.dblock_wait_in = "store"

PLAN_OF = {"bigcorp": "enterprise", "acme": "team", "solo": "free"}
AT_ONCE = {"enterprise": 4, "team": 2, "free": 1}
LONGEST_REPLY = 100


def cap_of(tenant, **_):
    """This could read your database. A tenant that has no plan gets 0, and its calls wait until it has one."""
    return AT_ONCE.get(PLAN_OF.get(tenant), 0)


# The interval spreads the requests out. Without it a backlog would spend a minute's quota in its first seconds, and a
# tenant that came just afterwards would have to wait for the next minute.
requests = Limit("llm", rate="60/m", concurrency=5, interval="1s")
tokens = Limit("llm-tokens", rate="20000/m", cost=lambda text, **_: len(text) // 4 + LONGEST_REPLY)
plan = Limit("plan", key="tenant", concurrency=cap_of)


@app.task(base=ThrottledTask, bind=True, lock_limits=[requests, tokens, plan])
def summarize(self, tenant, text):
    return ask(self, tenant, f"Summarize: {text}")


@app.task(base=ThrottledTask, bind=True, lock_limits=[requests, tokens, plan])
def translate(self, tenant, text, language="French"):
    return ask(self, tenant, f"In {language}: {text}")


def ask(task, tenant, prompt):
    body = json.dumps({"user": tenant, "prompt": prompt, "max_tokens": LONGEST_REPLY}).encode()
    try:
        with urllib.request.urlopen(os.environ["EXAMPLE_API"], body, timeout=30) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        if error.code != 429:
            raise
        task.lease.settle(tokens, 0)
        # Every worker stops, and this call is the first to try again.
        raise task.back_off(error.headers.get("Retry-After"), limit=requests) from None
    # The cost was an estimate. What was not used is free for other calls at once.
    task.lease.settle(tokens, reply["usage"]["total_tokens"])
    return reply["text"]

"""Runs the code of each page in docs/recipes, and checks what the page says of it."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import redis
import requests
import sqlalchemy as sa
import yaml
from celery import signals

from celery_dblock import ConfigurationError, LockBusy, Locks, SingletonTask, TaskDropped
from tests.docs.recipe_pages import Api, Reply, blocks, file_name
from tests.support import commands
from tests.support.processes import Process, free_port, wait_for
from tests.support.project import ROOT, job

PAGES = {path.stem: path.read_text() for path in (ROOT / "docs/recipes").glob("*.md")}

# A shared task would join every later app of pytest's process.
UNSHARED_TASKS = "import functools\napp.task = functools.partial(app.task, shared=False)\n"
PROJ = """
import sqlalchemy
from {name} import app

engine = sqlalchemy.create_engine("sqlite:///{folder}/proj.db", poolclass=sqlalchemy.NullPool)
"""
NOTE_THE_RUN = "\nopen(__file__ + '.ran', 'w').close()\n"


def runs(page, *files):
    """Give a test's `recipe` fixture these files of a page. The test fails unless it runs each of them."""
    return pytest.mark.parametrize("recipe", [(page, files)], indirect=True, ids=[page])


class Recipe:
    """A page's files in a project, with the module `proj` that the pages import their app from."""

    def __init__(self, page, files, make_project, monkeypatch):
        self.text, self._make_project, self._monkeypatch = PAGES[page], make_project, monkeypatch
        sources = {file_name(block): block for block in blocks(self.text, "python")}
        self.sources = {name: sources[name] for name in files}
        self.modules = [name.removesuffix(".py") for name in files]

    def set_up(self, source="", server=None, **settings):
        places = {"store": server or "memory://", "broker": server or "memory://", "results": server}
        self.project = project = self._make_project(UNSHARED_TASKS + source, **places, **settings)
        (project.folder / "proj.py").write_text(PROJ.format(name=project.name, folder=project.folder))
        for name, code in self.sources.items():
            (project.folder / name).parent.mkdir(exist_ok=True)
            (project.folder / name).write_text(code + NOTE_THE_RUN)
        return project

    def load(self, **options):
        """Import the last of the files."""
        project = self.set_up(imports=self.modules, **options)
        self.app = project.app
        self._monkeypatch.syspath_prepend(project.folder)
        return importlib.import_module(self.modules[-1])


@pytest.fixture
def recipe(request, project, monkeypatch):
    yield (recipe := Recipe(*request.param, project, monkeypatch))
    for module in ("proj", *recipe.modules):
        sys.modules.pop(module, None)
    assert [name for name in recipe.sources if not (recipe.project.folder / f"{name}.ran").exists()] == []


@pytest.fixture
def api(monkeypatch):
    with Api() as api:
        monkeypatch.setenv("API_URL", api.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield api


def states(calls):
    return [call.state for call in calls]


def kill_child(worker, pid):
    [child] = [child for child in worker.children() if child.pid == pid]
    child.kill()


def test_each_python_block_is_run_by_a_test():
    tests = [test for name, test in globals().items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
    claimed = [value for mark in marks if mark.args[:1] == ("recipe",) for value in mark.args[1]]
    written = [(page, file_name(block)) for page, text in PAGES.items() for block in blocks(text, "python")]
    assert sorted(written) == sorted({(page, name) for page, files in claimed for name in files})


def test_no_block_is_of_a_kind_that_no_test_reads():
    fences = {(page, kind) for page, text in PAGES.items() for kind in re.findall(r"^ *```(.*)", text, re.M)[::2]}
    assert {fence for fence in fences if fence[1] != "python"} == {("paid-api", "sh"), ("kubernetes", "yaml")}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", PAGES[page])
    assert targets and [each for each in targets if not (ROOT / "docs/recipes" / each).exists()] == []


# paid-api.md


def summary(tokens_used):
    return Reply(body={"summary": "short", "tokens_used": tokens_used})


@runs("paid-api", "summaries.py")
def test_a_tenant_at_its_cap_delays_no_other(recipe, api, dblock):
    summarize, api.answer = recipe.load().summarize, lambda request: summary(10)
    with dblock.hold(summarize, "acme", ""), dblock.hold(summarize, "solo", ""):
        calls = [dblock.send(summarize, tenant, "text") for tenant in ("solo", "acme")]
        assert states(calls) == ["PENDING", "SUCCESS"]
    dblock.advance(0)
    assert calls[0].get() == "short"


@runs("paid-api", "summaries.py")
@pytest.mark.parametrize(("reply", "started"), [(summary(100), 10), (summary(10_000), 2), (Reply(500), 4)])
def test_the_true_cost_replaces_the_estimate_unless_the_call_fails(recipe, api, dblock, reply, started):
    summarize, api.answer = recipe.load().summarize, lambda request: reply
    for _ in range(10):
        dblock.send(summarize, "acme", "x" * 16_000)
    assert len(api.requests) == started


@runs("paid-api", "summaries.py")
def test_a_text_that_can_never_fit_fails_at_once(recipe, api, dblock):
    with pytest.raises(ConfigurationError):
        dblock.send(recipe.load().summarize, "acme", "x" * 80_000).get()
    assert api.requests == []


@runs("paid-api", "summaries.py")
def test_a_small_tenant_does_not_wait_behind_a_backlog(recipe, api, dblock):
    summarize, api.answer = recipe.load().summarize, lambda request: summary(10)
    for tenant in ["acme"] * 130 + ["solo"]:
        dblock.send(summarize, tenant, tenant)
    assert len(api.requests) == 60
    dblock.advance("90s")
    texts = [request.json["text"] for request in api.requests]
    assert (texts.count("acme"), texts.count("solo")) == (119, 1)


@runs("paid-api", "summaries.py")
def test_a_429_stops_every_tenant_until_retry_after(recipe, api, dblock):
    summarize, api.answer = recipe.load().summarize, lambda request: Reply(429, headers=[("Retry-After", "30")])
    calls = [dblock.send(summarize, tenant, "text") for tenant in ("acme", "solo")]
    api.answer = lambda request: summary(10)
    dblock.advance(29)
    assert (len(api.requests), states(calls)) == (1, ["PENDING", "PENDING"])
    dblock.advance(2)
    assert states(calls) == ["SUCCESS", "SUCCESS"]


@runs("paid-api", "summaries.py")
def test_a_call_fails_after_twenty_back_offs(recipe, api, dblock):
    summarize, api.answer = recipe.load().summarize, lambda request: Reply(429)
    call = dblock.send(summarize, "acme", "text")
    dblock.advance("1h")
    assert (call.state, len(api.requests)) == ("FAILURE", 21)
    with pytest.raises(LockBusy):
        call.get()


@runs("paid-api", "summaries.py")
def test_the_command_pauses_one_tenant(recipe, api, dblock):
    summarize, api.answer = recipe.load().summarize, lambda request: summary(10)
    [command] = blocks(recipe.text, "sh")
    assert commands.run(recipe.app, *shlex.split(command.removeprefix("celery -A proj dblock "))).exit_code == 0
    calls = [dblock.send(summarize, tenant, "text") for tenant in ("acme", "solo")]
    dblock.advance("9m")
    assert states(calls) == ["PENDING", "SUCCESS"]
    dblock.advance("2m")
    assert calls[0].state == "SUCCESS"


# ordered-webhooks.md


@runs("ordered-webhooks", "webhooks.py")
def test_webhooks_keep_their_order_through_a_retry_and_a_failure(recipe, api, servers, cleanup):
    webhooks = recipe.load(server=servers.url("redis"))
    is_up, failures = threading.Event(), {"1-created": 503, "1-paid": 400}
    cleanup.callback(is_up.set)

    def received(path):
        return [request.json["id"] for request in api.requests if request.path == path]

    def answer(request):
        if request.path == "/slow":
            is_up.wait(60)
        return Reply(failures.pop(request.json["id"], 200))

    api.answer = answer
    recipe.project.workers(2)
    for path, order in [("/slow", 1), ("/slow", 2), ("/fast", 3)]:
        webhooks.announce_order(api.url + path, order)
    wait_for(lambda: len(received("/fast")) == 3 and received("/slow"), "the fast endpoint's events")
    assert (received("/fast"), received("/slow")) == (["3-created", "3-paid", "3-shipped"], ["1-created"])
    is_up.set()
    wait_for(lambda: len(received("/slow")) == 7, "the slow endpoint's events")
    assert received("/slow") == ["1-created", "1-created", "1-paid", "1-shipped", "2-created", "2-paid", "2-shipped"]


# charge-once.md


def idempotency_keys(api):
    return [request.headers["Idempotency-Key"] for request in api.requests]


@runs("charge-once", "billing.py")
def test_duplicates_of_a_charge_are_dropped_for_62_days(recipe, api, dblock):
    charge, api.answer = recipe.load().charge, lambda request: Reply(body={"id": "charge-1"})
    with dblock.hold(charge, 7, 500):
        first, duplicate = dblock.send(charge, 7, 500), dblock.send(charge, 7, 500)
    dblock.advance("61 days")
    assert first.get() == "charge-1"
    for call in (duplicate, dblock.send(charge, 7, 500)):
        with pytest.raises(TaskDropped) as dropped:
            call.get()
        assert (call.state, dropped.value.reason) == ("REVOKED", "done")
    assert idempotency_keys(api) == ["invoice-7"]

    dblock.advance("2 days")
    assert states([dblock.send(charge, 7, 500), dblock.send(charge, 7, 500)]) == ["SUCCESS", "REVOKED"]
    charge.reset_lock(7, 500)
    assert dblock.send(charge, 7, 500).state == "SUCCESS"


@runs("charge-once", "billing.py")
def test_a_lost_reply_repeats_the_request_with_the_same_idempotency_key(recipe, api, dblock):
    charge, replies = recipe.load().charge, [None, Reply(body={"id": "charge-1"})]
    api.answer = lambda request: replies.pop(0)
    with pytest.raises(requests.ConnectionError):
        dblock.send(charge, 7, 500).get()
    assert dblock.send(charge, 7, 500).get() == "charge-1"
    assert idempotency_keys(api) == ["invoice-7", "invoice-7"]


@runs("charge-once", "billing.py")
def test_a_kill_after_the_charge_repeats_the_request_with_the_same_idempotency_key(recipe, api, servers):
    charge = recipe.load(server=servers.url("redis")).charge

    def kill_the_first_run(request):
        if len(api.requests) > 1:
            return Reply(body={"id": "charge-1"})
        [holder] = charge.lock_status(7, 500).holders
        return kill_child(worker, holder.pid)

    api.answer, worker = kill_the_first_run, recipe.project.worker()
    assert charge.delay(7, 500).get(timeout=90) == "charge-1"
    assert idempotency_keys(api) == ["invoice-7", "invoice-7"]


@runs("charge-once", "payment_status.py")
def test_a_run_that_lost_its_lock_cannot_overwrite_a_newer_one(recipe, api, dblock):
    module, newer = recipe.load(), []
    [column] = re.findall("`(token BIGINT.*?)`", recipe.text)
    with module.engine.begin() as connection:
        connection.execute(sa.text(f"CREATE TABLE invoices (id INTEGER PRIMARY KEY, status TEXT, {column})"))
        connection.execute(sa.text("INSERT INTO invoices (id) VALUES (7)"))

    def overtake_the_first_run(request):
        if len(api.requests) > 1:
            return Reply(body="paid")
        module.refresh_status.unlock(7)
        newer.append(module.refresh_status(7))
        return Reply(body="open")

    api.answer = overtake_the_first_run
    assert (module.refresh_status(7), newer) == (False, [True])
    with module.engine.connect() as connection:
        status, token = connection.execute(sa.text("SELECT status, token FROM invoices")).one()
    assert status == "paid" and token > 2**32


# inbox.md


@pytest.fixture
def inbox(recipe, api, dblock, monkeypatch):
    def load(policy="coalesce"):
        recipe.sources["inbox.py"] = recipe.sources["inbox.py"].replace("coalesce", policy)
        module, calls = recipe.load(), []
        module.messages.create(module.engine)
        task = module.process_inbox
        monkeypatch.setattr(task, "delay", lambda user_id: calls.append(dblock.send(task, user_id)))
        return module, calls

    return load


@runs("inbox", "inbox.py")
@pytest.mark.parametrize(("policy", "more_runs"), [("drop", 0), ("defer", 5), ("coalesce", 1)])
def test_five_messages_arrive_during_a_run(inbox, api, dblock, policy, more_runs):
    module, calls = inbox(policy)

    def receive_more(request):
        for body in "bcdef" if len(api.requests) == 1 else "":
            module.receive(1, body)
        return Reply()

    api.answer = receive_more
    module.receive(1, "a")
    dblock.advance("1m")
    assert sorted(states(calls)) == ["REVOKED"] * (5 - more_runs) + ["SUCCESS"] * (1 + more_runs)
    assert ["".join(request.json["messages"]) for request in api.requests] == (["a", "bcdef"] if more_runs else ["a"])


@runs("inbox", "inbox.py")
def test_the_rows_of_a_failed_run_wait_for_that_users_next_message(inbox, api):
    (module, calls), replies = inbox(), [Reply(500), Reply(), Reply()]
    api.answer = lambda request: replies.pop(0)
    for user_id, body in [(1, "a"), (2, "b"), (1, "c")]:
        module.receive(user_id, body)
    assert states(calls) == ["FAILURE", "SUCCESS", "SUCCESS"]
    assert [request.json["messages"] for request in api.requests] == [["a"], ["b"], ["a", "c"]]


# tenant-header.md

TENANT_TASKS = """
from celery_dblock import Limit, ThrottledTask

def tenant_key(*args, **kwargs):
    import tenancy
    return tenancy.tenant_key()

@app.task(name="retried", bind=True, base=ThrottledTask, lock_limits=[Limit("plan", key=tenant_key, concurrency=1)])
def retried(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return f"retried by {tenant_key()}"
""" + job("ordered", lock_key="KEY", lock_ordered=True, lock_ttl="1h").replace("'KEY'", "tenant_key")


@pytest.fixture
def exports(recipe, cleanup):
    def load(**options):
        module, tenancy = recipe.load(**options), sys.modules["tenancy"]
        cleanup.callback(signals.before_task_publish.disconnect, tenancy.add_header)
        cleanup.callback(signals.task_prerun.disconnect, tenancy.enter_tenant)
        cleanup.callback(signals.task_postrun.disconnect, tenancy.leave_tenant)
        return module

    return load


@runs("tenant-header", "tenancy.py", "exports.py")
def test_the_header_gives_each_tenant_its_own_limit_in_a_worker(recipe, exports, servers):
    entry = {"task": "exports.export", "args": ["x"], "schedule": 0.5, "options": {"headers": {"tenant": "cron"}}}
    module = exports(source=TENANT_TASKS, server=servers.url("redis"), beat_schedule={"export": entry})
    project, export, locks = recipe.project, module.export, Locks(recipe.app)
    project.start("beat", "-S", "dblock")
    worker = project.worker(concurrency=1)
    calls = [module.request_export("acme", report) for report in "abcd"]
    wait_for(lambda: locks.status("exports.export:acme").waiting == 2, "two of acme's calls to be parked")
    assert module.request_export("solo", "e").get(timeout=60) == "e for solo"
    assert export.apply_async(["f"], headers={"tenant": "solo"}).get(timeout=60) == "f for solo"
    # The child has just run solo's call, and must not take this one for solo's too.
    with pytest.raises(LookupError):
        export.delay("g").get(timeout=60)

    locks.override("exports.export:acme", rate="10/h")
    assert [call.get(timeout=60) for call in calls] == [f"{report} for acme" for report in "abcd"]

    with module.as_tenant("acme"):
        chained = (project.retried.s() | export.s()).delay()
        ordered = [project.ordered.delay(value=number) for number in range(5)]
    assert chained.get(timeout=60) == "retried by acme for acme"
    wait_for(lambda: states(ordered) == ["SUCCESS"] * 5, "the ordered calls")
    assert [note["value"] for note in project.notes("start")] == list(range(5))
    with pytest.raises(LookupError):
        project.ordered.apply_async(headers={"tenant": "acme"})
    worker.wait_for_log("x for cron")

    # The main process cannot make the key of a child that is killed, so it leaves that lock to its lease.
    with module.as_tenant("acme"):
        running = project.hold(project.ordered)
    [holder] = locks.status("ordered:acme").holders
    kill_child(worker, holder.pid)
    wait_for(lambda: running.result.state == "FAILURE", "the worker to report its lost child")
    assert [holder.task_id for holder in locks.status("ordered:acme").holders] == [running.id]


@runs("tenant-header", "tenancy.py", "exports.py")
def test_the_tenant_must_be_set_for_the_fixture_and_for_lock_status(exports, dblock):
    module = exports()
    with module.as_tenant("acme"):
        calls = [dblock.send(module.export, report) for report in "abc"]
        status = module.export.lock_status("c")
        assert (status.key, status.waiting) == ("exports.export:acme", 1)
        dblock.advance("2h")
    assert calls[2].get() == "c for acme"
    with pytest.raises(LookupError):
        module.export.lock_status("c")


@runs("tenant-header", "tenancy.py", "exports.py")
def test_equal_calls_of_two_tenants_collide_unless_the_key_has_the_tenant(recipe, exports, dblock):
    module = exports()
    [written] = re.findall("`lock_key=(lambda.*?)`", recipe.text)
    for lock_key, state in [("*", "REVOKED"), (eval(written, vars(module)), "SUCCESS")]:

        @recipe.app.task(name=state, base=SingletonTask, lock_key=lock_key, lock_on_conflict="drop")
        def task(report): ...

        with module.as_tenant("acme"), dblock.hold(task, "sales"), module.as_tenant("solo"):
            assert dblock.send(task, "sales").state == state


# django-rows.md


@runs("django-rows", "mail/models.py", "mail/claims.py", "mail/tasks.py")
@pytest.mark.parametrize("database", ["postgresql", "mysql"])
def test_workers_share_a_django_table(recipe, servers, database):
    project = recipe.set_up()
    command = [sys.executable, "-m", "tests.docs.recipe_django", servers.url(database)]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


# kubernetes.md

CLUSTER_TASKS = job(lock_key=[], lock_on_conflict="defer") + job("tick", base=None)
CLUSTER_PROJ = """
import os
from celery import Celery
from {name} import app as tasks

app = Celery("proj")
app.config_from_object("celeryconfig")
app.conf.dblock_timeout = os.environ.get("STORE_TIMEOUT", 5)
app.conf.task_default_queue = tasks.conf.task_default_queue
app.conf.beat_schedule = {{"tick": {{"task": "tick", "schedule": 0.5}}}}
"""


def manifests():
    return {each["metadata"]["name"]: each for each in map(yaml.safe_load, blocks(PAGES["kubernetes"], "yaml"))}


def pod_spec(name):
    spec = manifests()[name]["spec"]
    return spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]


class Pod:
    """Runs a manifest's container as a process, with a folder of its own in place of each volume."""

    def __init__(self, name, project, secret):
        [self._container] = pod_spec(name)["containers"]
        assert self._container["envFrom"] == [{"secretRef": {"name": "proj"}}]
        self._project, self.folder = project, project.folder / f"{name}-{os.urandom(4).hex()}"
        self.folder.mkdir()
        self._env = project.env | secret | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self._env |= {each["name"]: self._mounted(each["value"]) for each in self._container.get("env", ())}

    def start(self):
        self.process = Process(self._container["command"], self.folder / "log", cwd=self.folder, env=self._env)
        self._project.processes.append(self.process)
        return self

    def passes(self, probe):
        command = map(self._mounted, self._container[probe]["exec"]["command"])
        return subprocess.run(list(command), capture_output=True, timeout=60).returncode == 0

    def terminate(self):
        self.process.popen.terminate()

    def exit_code(self):
        return self.process.popen.wait(90)

    def _mounted(self, text):
        for mount in self._container.get("volumeMounts", ()):
            text = text.replace(mount["mountPath"], str(self.folder))
        return text


@pytest.fixture
def pod(recipe, servers):
    url = servers.url("redis")
    # In a pod, the tasks must also join the app that has the page's settings.
    project = recipe.set_up(CLUSTER_TASKS.replace("shared=False", "shared='BROKER_URL' in os.environ"), server=url)
    (project.folder / "proj.py").write_text(CLUSTER_PROJ.format(name=project.name))
    return lambda name, **secret: Pod(name, project, {"BROKER_URL": url, "STORE_URL": url, **secret})


def test_the_manifests_fit_together():
    kinds = {name: each["kind"] for name, each in manifests().items()}
    assert kinds == {"beat": "Deployment", "worker": "Deployment", "dblock-health": "CronJob"}
    for name in ("beat", "worker"):
        spec, [container] = manifests()[name]["spec"], pod_spec(name)["containers"]
        assert spec["replicas"] == 2 and spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
        assert all(isinstance(word, str) for word in container["command"])
        volumes = [volume["name"] for volume in pod_spec(name).get("volumes", ())]
        assert [mount["name"] for mount in container.get("volumeMounts", ())] == volumes


@runs("kubernetes", "celeryconfig.py")
def test_the_probes_and_health_follow_the_beats_through_a_deploy(recipe, pod):
    health, old, new = pod("dblock-health").start(), pod("beat"), pod("beat")
    assert health.exit_code() == 1 and "No beat has been seen" in health.process.log
    assert not old.passes("startupProbe") and not old.passes("livenessProbe")

    for beat in (old.start(), new.start()):
        wait_for(lambda beat=beat: beat.passes("startupProbe"), "the startup probe")
        assert beat.passes("livenessProbe")
    old.terminate()
    assert old.exit_code() == 0
    sent = new.process.log.count("Sent slot")
    wait_for(lambda: new.process.log.count("Sent slot") > sent, "the new beat to go on")
    assert pod("dblock-health").start().exit_code() == 0

    # Make both files look old. Only the beat that still runs touches its own again.
    for beat in (old, new):
        os.utime(beat.folder / "alive", (0, (beat.folder / "alive").stat().st_mtime - 90))
    wait_for(lambda: new.passes("livenessProbe"), "the liveness probe")
    assert not old.passes("livenessProbe")


@runs("kubernetes", "celeryconfig.py")
def test_a_store_outage_fails_health_and_not_the_probes(pod):
    missing = f"redis://127.0.0.1:{free_port()}/0"
    beat, health = (pod(name, STORE_URL=missing, STORE_TIMEOUT="0.5").start() for name in ("beat", "dblock-health"))
    wait_for(lambda: beat.passes("startupProbe"), "the startup probe")
    assert health.exit_code() == 1 and "unavailable" in health.process.log
    os.utime(beat.folder / "alive", (0, 0))
    wait_for(lambda: beat.passes("livenessProbe"), "the liveness probe")


@runs("kubernetes", "celeryconfig.py")
def test_a_worker_finishes_its_run_on_sigterm_and_leaves_parked_calls_to_the_next(recipe, pod):
    project, old = recipe.project, pod("worker").start()
    running = project.hold(project.job, value=0)
    for value in (1, 2):
        project.job.delay(value=value)
    wait_for(lambda: project.job.lock_status().waiting == 2, "two calls to be parked")
    with redis.Redis.from_url(project.app.conf.broker_url) as broker:
        assert broker.llen(project.name) == 0

    old.terminate()
    old.process.wait_for_log("Warm shutdown")
    project.journal.open(running.gate)
    assert old.exit_code() == 0
    assert project.notes("end", id=running.id) and not project.job.lock_status().holders

    pod("worker").start()
    assert sorted(note["value"] for note in project.wait("end", 3)) == [0, 1, 2]

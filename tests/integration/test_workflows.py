"""No chain, group or chord hangs because of us."""

import os

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from celery_dblock import TaskDropped
from tests.support.processes import wait_for
from tests.support.project import job

POLICIES = ["drop", "return_none", "defer", "coalesce"]
SOURCE = (
    "".join(job(f"{policy}_", lock_name="shared", lock_key="key", lock_on_conflict=policy) for policy in POLICIES)
    + """
@app.task(name="tail", shared=False)
def tail(value):
    journal.note("tail", value=value)
    return ["tail", value]

@app.task(base=SingletonTask, name="replacing", bind=True, lock_name="shared",
          lock_key="key", lock_on_conflict="drop", shared=False)
def replacing(self, key):
    raise self.replace(drop_.s(key, value="replacement"))
"""
)


@pytest.fixture(scope="module", params=[pytest.param("redis", marks=pytest.mark.oldest), "database", "rpc"])
def p(request, shared_project, servers):
    places = {"redis": {}, "rpc": {"broker": "rabbitmq", "results": "rpc://"}}
    project = shared_project(
        SOURCE,
        **places.get(request.param) if request.param in places else {"results": f"db+{servers.url('postgresql')}"},
    )
    project.has_chords = request.param != "rpc"
    # Celery's children would race to create the tables.
    if request.param == "database":
        project.app.backend.get_state("none")
    project.worker(concurrency=3)
    return project


@pytest.fixture
def key():
    return f"k{os.urandom(4).hex()}"


def deferred(p, key):
    wait_for(lambda: f" s on shared:{key}" in p.logs)


def test_under_defer_both_chains_reach_their_tails(p, key):
    finish = p.hold(p.defer_, key)
    results = [chain(p.defer_.s(key, value=number), p.tail.s()).delay() for number in (1, 2)]
    deferred(p, key)
    finish()
    assert [result.get(timeout=60) for result in results] == [["tail", 1], ["tail", 2]]


@pytest.mark.parametrize("rest", ["task", "two tasks", "group", "chord"])
def test_under_drop_the_rest_of_the_chain_ends_visibly(p, key, rest):
    if rest == "chord" and not p.has_chords:
        rest = "group"
    pair = group(p.tail.s(), p.tail.s())
    rest = {"task": p.tail.s(), "two tasks": p.tail.s() | p.tail.s(), "group": pair}.get(rest) or pair | p.tail.s()
    finish = p.hold(p.drop_, key)
    with pytest.raises(TaskDropped):
        (p.drop_.s(key) | rest).delay().get(timeout=60)
    finish()


def test_under_return_none_the_chain_goes_on(p, key):
    finish = p.hold(p.drop_, key)
    assert chain(p.return_none_.s(key, value=1), p.tail.s()).delay().get(timeout=60) == ["tail", None]
    finish()


@pytest.mark.parametrize("how", ["expires", "is revoked"])
def test_a_chain_whose_deferred_head_never_runs_raises(p, key, how):
    finish = p.hold(p.defer_, key)
    head = p.defer_.s(key).set(**{"expires": 2} if how == "expires" else {})
    result = chain(head, p.tail.s(), p.tail.s()).delay()
    if how == "is revoked":
        deferred(p, key)
        result.parent.parent.revoke()
    # Its own state, so that the head's error cannot stand in for it.
    with pytest.raises(TaskRevokedError):
        result.get(timeout=60, follow_parents=False)
    finish()


@pytest.mark.parametrize("policy", POLICIES)
def test_a_group_or_chord_whose_members_share_a_key_never_overlaps_or_hangs(p, key, policy):
    finish = p.hold(p.drop_, key)
    header = group(getattr(p, f"{policy}_").s(key, 0.05, value=number) for number in range(3))
    result = chord(header, p.tail.s()).delay() if p.has_chords else header.delay()
    wait_for(lambda: p.logs.count(f"on shared:{key}") >= (1 if policy == "defer" else 3))
    if policy == "coalesce":
        wait_for(lambda: p.logs.count(f"dropped on shared:{key}") == 2)
    finish()
    if values := {"defer": [0, 1, 2], "return_none": [None] * 3}.get(policy):
        assert result.get(timeout=60) == (["tail", values] if p.has_chords else values)
    else:
        with pytest.raises((ChordError, TaskDropped)):
            result.get(timeout=60)
    assert p.most_at_once(key=key) == 1


def test_a_chord_over_a_chain_with_a_dropped_head_fails(p, key):
    finish = p.hold(p.drop_, key)
    header = group(p.drop_.s(key) | p.tail.s(), p.tail.s(1))
    with pytest.raises((ChordError, TaskDropped)):
        (chord(header, p.tail.s()) if p.has_chords else header).delay().get(timeout=60)
    finish()


def test_a_deferred_call_keeps_its_link(p, key):
    finish = p.hold(p.defer_, key)
    p.defer_.apply_async([key], {"value": key}, link=p.tail.s())
    deferred(p, key)
    finish()
    assert len(p.wait("tail", value=key)) == 1


def test_a_replacement_on_the_same_key_is_not_dropped(p, key):
    assert chain(p.replacing.s(key), p.tail.s()).delay().get(timeout=60) == ["tail", "replacement"]

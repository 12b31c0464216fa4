"""Today's code reads and produces the records, headers, keys and JSON output that the first release did."""

import os
import subprocess
import sys

import pytest

from tests.compat import keys, observations, scenes
from tests.compat.record import FORMAT_1, load
from tests.compat.released import python_path
from tests.compat.stage import Stage
from tests.compat.test_format import LOCK_1

pytestmark = pytest.mark.oldest

RECORDED = load("scenes")
each_scene = pytest.mark.parametrize("name", RECORDED)


@pytest.fixture(params=["redis", "sqlite"])
def url(request, servers):
    return servers.url(request.param)


@each_scene
def test_records_and_headers_are_written_as_released(name, url):
    observations.assert_alike(observations.write(scenes.SCENES[name], url), RECORDED[name]["written"])


@each_scene
def test_released_records_and_headers_give_the_same_decisions_and_json(name, url):
    seen = observations.read(scenes.SCENES[name], url, RECORDED[name]["written"])
    observations.assert_alike(seen, RECORDED[name]["read"])


def test_the_scenes_use_every_part_of_a_lock_and_every_header():
    snapshots = [scene["written"]["seen"] for scene in RECORDED.values()]
    parts = {part for seen in snapshots for record in seen["records"].values() for part in record["body"]}
    assert parts >= set(LOCK_1)
    headers = {name for seen in snapshots for message in seen["messages"] for name in message["headers"]}
    assert headers >= {f"dblock_{name}" for name in ("notes", "serializer", "slot", "entry", "token", "catchup")}


def test_keys_are_spelled_as_released():
    assert keys.spell_keys() == load("keys")


def test_schedules_have_the_fingerprints_that_released_beats_give_them(url):
    with Stage(url) as stage:
        assert scenes.fingerprints(stage) == load("fingerprints")


def test_check_and_prune_print_the_released_json(url):
    with Stage(url) as stage:
        assert scenes.upkeep(stage) == load("upkeep")


def test_the_recorded_data_is_what_the_first_release_produces(released, tmp_path):
    command = [sys.executable, "-m", "tests.compat.record", tmp_path]
    env = os.environ | python_path(released)
    done = subprocess.run(command, cwd=released, env=env, capture_output=True, text=True, timeout=200)
    assert done.stdout == f"Recording {released}/celery_dblock\n", done.stderr
    for name, scene in load("scenes", tmp_path).items():
        for step in ("written", "read"):
            observations.assert_alike(scene[step], RECORDED[name][step])
    for path in FORMAT_1.iterdir():
        assert path.stem == "scenes" or load(path.stem, tmp_path) == load(path.stem)

"""Plays scenes, and compares what was seen at different times and on different hosts."""

import json
import os
import re
import socket
import time
from datetime import datetime, timedelta

import pytest

from tests.compat.stage import Stage

_MICROSECONDS = r"(?<![\w-])\d{16}(?![\w-])"
_ISO_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_OWNER = r'(?<=\d, ")[0-9a-f]{16}(?=", \d)'


def write(scene, url):
    with Stage(url) as stage:
        return _timed(scene(stage).write)


def read(scene, url, written):
    """Plant what was written as if that had been a moment ago, and see what becomes of it."""
    with Stage(url) as stage:
        playing = scene(stage)

        def plant_and_read():
            snapshot = _shifted(written["seen"], time.time_ns() // 1000 - written["ended"])
            stage.plant(snapshot["records"])
            return playing.read(snapshot["messages"])

        return _timed(plant_and_read)


def assert_alike(today, released):
    """All must be equal, but for the times, which may differ by as long as either took, and a second."""
    (text, times), (released_text, released_times) = _without_times(today), _without_times(released)
    assert text == released_text
    leeway = max(each["ended"] - each["began"] for each in (today, released)) + 10**6
    assert times == pytest.approx(released_times, abs=leeway)


def _timed(action):
    began = time.time_ns() // 1000
    text = json.dumps(action(), sort_keys=True)
    ended = time.time_ns() // 1000
    host, pid = json.dumps(socket.gethostname()), os.getpid()
    text = re.sub(_OWNER, "0" * 15 + "a", text.replace(f"{host}, {pid},", '"host", 42,'))
    return {"began": began, "ended": ended, "seen": json.loads(text)}


def _shifted(value, microseconds):
    text = re.sub(_MICROSECONDS, lambda found: str(int(found[0]) + microseconds), json.dumps(value))
    shift = timedelta(microseconds=microseconds)
    return json.loads(re.sub(_ISO_TIME, lambda found: (datetime.fromisoformat(found[0]) + shift).isoformat(), text))


def _without_times(observation):
    text = re.sub(_UUID, "UUID", json.dumps(observation["seen"], sort_keys=True, indent=1))
    pattern = f"({_MICROSECONDS})|({_ISO_TIME})"
    times = [
        (int(number) if number else datetime.fromisoformat(spelled).timestamp() * 10**6) - observation["began"]
        for number, spelled in re.findall(pattern, text)
    ]
    return re.sub(pattern, lambda found: "MICROSECONDS" if found[1] else "ISO_TIME", text), times

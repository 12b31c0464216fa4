"""Writes down what the `celery_dblock` on the path stores, sends and offers: ``python -m tests.compat.record FOLDER``.

The files in format_1/ came from this, run on the first release. They must never change.
"""

import json
import sys
import tempfile
from pathlib import Path

import celery_dblock
from tests.compat import interface, keys, observations, scenes
from tests.compat.stage import Stage

FORMAT_1 = Path(__file__).with_name("format_1")


def load(name, folder=FORMAT_1):
    return json.loads((folder / f"{name}.json").read_text())


def observe(scratch):
    played = {}
    for name, scene in scenes.SCENES.items():
        written = observations.write(scene, f"sqlite:///{scratch}/{name}")
        played[name] = {"written": written, "read": observations.read(scene, f"sqlite:///{scratch}/{name}2", written)}
    with Stage(f"sqlite:///{scratch}/beat") as beat, Stage(f"sqlite:///{scratch}/upkeep") as upkeep:
        stable = {"fingerprints": scenes.fingerprints(beat), "upkeep": scenes.upkeep(upkeep)}
    return stable | {
        "scenes": played,
        "keys": keys.spell_keys(),
        "names": interface.describe_names(),
        "signals": interface.describe_signals(),
        "commands": interface.describe_commands(),
        "errors": interface.store_errors(),
    }


if __name__ == "__main__":
    print(f"Recording {celery_dblock.__path__[0]}")
    with tempfile.TemporaryDirectory() as folder:
        for name, data in observe(folder).items():
            Path(sys.argv[1], f"{name}.json").write_text(json.dumps(data, indent=1, sort_keys=True) + "\n")

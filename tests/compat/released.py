"""The code of the first release, taken from git's history, for running beside today's."""

import io
import os
import subprocess
import tarfile

from tests.support.project import ROOT
from tests.support.servers import MissingServer

COMMIT = "36c45fc"
"""The release that stored format 1."""


def check_out(folder):
    """Put the released package in a folder. Any process that has the folder first in its path imports that one."""
    done = subprocess.run(["git", "archive", COMMIT, "celery_dblock"], cwd=ROOT, capture_output=True, timeout=120)
    if done.returncode:
        raise MissingServer(f"commit {COMMIT} is not in this clone: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def python_path(*folders):
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT]))}

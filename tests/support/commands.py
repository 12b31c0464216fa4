"""Runs ``celery dblock`` in this process."""

import json

from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_dblock.cli import dblock as command


def run(app, *arguments, answer=None):
    return CliRunner().invoke(command, arguments, obj=CLIContext(app, True, None), input=answer, catch_exceptions=False)


def run_json(app, *arguments):
    return json.loads(run(app, *arguments, "--json").stdout)


def failure(app, *arguments):
    result = run(app, *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    return result.stderr

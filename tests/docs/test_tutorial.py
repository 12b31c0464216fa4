"""Follows docs/tutorial.md, with its own files and commands, and compares the output with what it shows."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.docs.recipe_pages import blocks, file_name
from tests.support.http import Client, url_printed_by
from tests.support.processes import Process, free_port, wait_for
from tests.support.project import ROOT
from tests.support.servers import find

pytestmark = pytest.mark.oldest

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
ACTIVATE = ". .venv/bin/activate"
INSTALL = ["python3 -m venv .venv", ACTIVATE, 'pip install "/path/to/celery-dblock[web]"']
"""The test's own environment stands in for these, since they need a package index."""
KEEPS_RUNNING = {"redis-server", "worker", "beat", "web"}


class Terminal:
    def __init__(self, folder, number, cleanup):
        self._folder, self._log, self._cleanup = folder, folder.parent / f"terminal-{number}.log", cleanup
        self._command, self._is_activated, self.process = None, False, None

    def type(self, line):
        assert not (self.process and self.process.is_alive), f"the terminal is busy, and cannot take {line}"
        if line == ACTIVATE:
            self._is_activated = True
        elif line not in INSTALL:
            self._command = shlex.split(line)
            self.start()

    def start(self):
        program, *arguments = self._command
        if program == "redis-server":
            program = find(program, "apt install redis-server")
        else:
            assert self._is_activated, f"this terminal would not find {program}"
            program = Path(sys.executable).with_name(program)
        arguments += ["--port", "0"] if "web" in arguments else []
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "C_FORCE_ROOT": "1"}
        self._log.write_text("")
        self.process = Process([program, *arguments], self._log, cwd=self._folder, env=env)
        self._cleanup.callback(self.process.kill)
        if not KEEPS_RUNNING.intersection(self._command):
            self.process.popen.wait(90)

    def expect(self, shown):
        def has_all_lines():
            is_running, log = self.process.is_alive, self.process.log
            if all(re.search(pattern, log, re.MULTILINE) for pattern in patterns):
                return is_running or self.process.popen.returncode == 0
            assert is_running or "dblock" in self._command, log
            if not is_running:
                # A reader is slower than this test, which may have asked before the worker or a beat was that far.
                self.start()
            return False

        lines = shown.replace("5566", "...").splitlines()
        patterns = [f"^{'.*'.join(map(re.escape, line.split('...')))}$" for line in lines]
        try:
            wait_for(has_all_lines, repr(shown), timeout=90)
        finally:
            print(self._command, self.process.log, sep="\n")


def follow(page, folder, cleanup):
    terminals = {}
    steps = re.finditer(r"\*\*terminal (\d)\*\*|^```(\w*)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    for number, language, block in (step.groups() for step in steps):
        if number:
            terminal = terminals.setdefault(int(number), Terminal(folder, number, cleanup))
        elif language == "python":
            (folder / file_name(block)).write_text(block)
        elif language == "sh":
            for line in block.splitlines():
                terminal.type(line)
        else:
            assert language == "text", f"the test cannot follow this block:\n{block}"
            terminal.expect(block)
    return terminals


def text_at(url):
    status, html = Client().ask(url)
    assert status == 200
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_the_tutorial_ends_with_waiting_calls_and_two_beats_in_the_dashboard(tmp_path, cleanup):
    (folder := tmp_path / "empty").mkdir()
    terminals = follow(TUTORIAL.replace("6390", str(free_port())), folder, cleanup)
    url, worker = url_printed_by(terminals[1].process), terminals[3].process

    def shows_each_unsent_email():
        sent, overview = worker.log.count("Sent email"), text_at(url)
        return 5 <= sent < 100 and f"Parked calls {100 - sent} " in overview and (100 - sent, overview)

    waiting, overview = wait_for(shows_each_unsent_email, "the dashboard to count the emails that wait")
    assert f"Longest backlogs Keys Queue Parked tasks.send_email celery {waiting} " in overview
    assert "Live beats 2 " in overview
    assert all(f" {terminals[number].process.pid} " in overview for number in (4, 5))

    rows = re.findall(r"^\| (Overview|Locks|Schedules) \|(.*)", TUTORIAL, re.MULTILINE)
    assert len(rows) == 3
    for name, row in rows:
        address, promised = url + name.lower().replace("overview", ""), re.findall("`(.*?)`", row)
        wait_for(lambda: all(words in text_at(address) for words in promised), f"{promised} on {name}")  # noqa: B023


def test_the_tutorial_installs_what_the_test_stands_in_for():
    assert blocks(TUTORIAL, "sh")[0].splitlines() == INSTALL
    assert re.search(r'^web = \["Flask', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)


def test_the_tutorial_runs_each_of_its_python_files():
    commands = "".join(blocks(TUTORIAL, "sh"))
    for name in map(file_name, blocks(TUTORIAL, "python")):
        assert f"python {name}\n" in commands or f"celery -A {name.removesuffix('.py')} " in commands

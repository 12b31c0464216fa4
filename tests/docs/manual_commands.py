"""Finds the ``celery ... dblock ...`` commands in a page, and gives them to the real parser without running them."""

import itertools
import re
import shlex

import click
from celery.bin.celery import celery

from celery_dblock.cli import dblock

_BLOCK = re.compile(r"^ *```[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_AS_TYPED = re.compile(r"(?<![\w./-])celery +(?:-\S+ +(?:[^\s-]\S* +)?)*dblock\b(?![-.]).*")
_AS_A_LIST = re.compile(r"""\[\s*(["']?celery["']?,[^]]*\bdblock\b[^]]*)\]""")


def commands_in(text):
    """Yield each command's words after ``celery``, and whether it must be complete.

    One in a code block must be. One in a sentence may only name a subcommand, without its arguments.
    """
    for block in _BLOCK.findall(text):
        for line in _AS_TYPED.findall(block.replace("\\\n", " ")):
            yield _words_of(line), True
        for items in _AS_A_LIST.findall(block):
            yield [item.strip().strip("\"'") for item in items.split(",") if item.strip()][1:], True
    for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text)):
        for line in _AS_TYPED.findall(span.replace("\n", " ")):
            yield _words_of(line), False


def _words_of(line):
    """Stop at a comment, at an operator such as a pipe, or at the end of a quoted string that the command is in."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(itertools.takewhile(lambda word: word.strip(lexer.punctuation_chars), lexer))[1:]
    except ValueError:
        return _words_of(line[: max(line.rfind('"'), line.rfind("'"))])


def problem_with(words, must_be_complete=True):
    """Return what the command line would say against these words, or None if it accepts them."""
    try:
        # Only split off Celery's own options. Converting them would import the app that -A names.
        _, (name, *rest), _ = celery.make_parser(click.Context(celery)).parse_args(list(words))
        if name != "dblock":
            return f"{name} is not the dblock command"
        _parse(dblock, rest, must_be_complete)
    except click.UsageError as error:
        return error.format_message()
    return None


def _parse(command, words, must_be_complete):
    if "--help" in words or not (words or must_be_complete):
        return
    if not isinstance(command, click.Group):
        command.make_context(command.name, list(words))
    elif not words:
        raise click.UsageError("Missing command.")
    else:
        # The group only loads its subcommands when it parses.
        context = command.make_context(command.name, list(words))
        _, subcommand, rest = command.resolve_command(context, list(words))
        _parse(subcommand, rest, must_be_complete)

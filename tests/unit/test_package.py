"""The package's shape: its layers, and its public names."""

import ast
import re

import celery_dblock
from celery_dblock import signals
from celery_dblock.settings import Settings
from tests.support.project import ROOT

LAYERS = [{"__init__", "cli", "testing"}, {"worker"}, {"tasks"}, {"beat"}, {"locks"}, {"stores"}]


def depth(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    package, checked = ROOT / "celery_dblock", 0
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        for name in imports_of(path):
            if name.startswith("celery_dblock."):
                assert depth(name.split(".")[1]) >= depth(part), f"{path} imports {name}"
                checked += 1
    assert checked > 100


def test_every_public_name_option_and_setting_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [name for name in celery_dblock.__all__ if getattr(celery_dblock, name)] + signals.__all__
    names += [name for name in dir(celery_dblock.SingletonTask) if name.startswith("lock_")]
    names += [f"dblock_{name}" for name in Settings.__annotations__]
    assert [name for name in names if not re.search(rf"`(task\.)?{name}\b", reference)] == []


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

"""The package's shape: its layers, and its public names."""

import ast
import re
from collections import Counter

import celery_dblock
from celery_dblock import signals
from celery_dblock.settings import Settings
from tests.support.project import ROOT

PACKAGE = ROOT / "celery_dblock"
LAYERS = [
    {"__init__", "cli", "web", "testing"},
    {"control"},
    {"worker"},
    {"tasks"},
    {"beat"},
    {"waiting", "history"},
    {"locks"},
    {"policy"},
    {"stores"},
    {"rows", "telemetry", "util", "errors", "settings", "signals"},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def files_of(part):
    return sorted((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]


def imports_of(part):
    """Every name that a part of the package imports, inside functions too."""
    for node in (node for path in files_of(part) for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def parts_imported_by(part):
    return {name.split(".")[1] for name in imports_of(part) if name.startswith("celery_dblock.")} - {part}


def test_every_part_of_the_package_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(DEPTHS)


def test_imports_point_down_the_layers():
    imports = [(part, other) for part in DEPTHS for other in parts_imported_by(part)]
    assert [(part, other) for part, other in imports if DEPTHS[other] < DEPTHS[part]] == []
    assert ("tasks", "locks") in imports


def test_the_policy_can_reach_no_store_clock_or_message():
    outside = {name for name in imports_of("policy") if not name.startswith("celery_dblock.policy")}
    harmless = ("celery_dblock.util.units.", "collections.abc.", "dataclasses.", "enum", "types.", "typing.")
    assert outside
    assert {name for name in outside if not name.startswith(harmless)} == set()


def test_the_policy_raises_only_for_a_bad_option():
    functions = (node for path in files_of("policy") for node in ast.walk(ast.parse(path.read_text())))
    functions = [node for node in functions if isinstance(node, ast.FunctionDef)]
    raising = [each.name for each in functions if any(isinstance(node, ast.Raise) for node in ast.walk(each))]
    assert raising == ["parse_concurrency"]


def test_the_command_line_and_the_dashboard_reach_locks_and_schedules_only_through_control():
    assert parts_imported_by("cli") - LAYERS[-1] == {"control", "web"}
    assert parts_imported_by("web") - LAYERS[-1] == {"control"}


def test_every_public_name_option_and_setting_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [name for name in celery_dblock.__all__ if getattr(celery_dblock, name)] + signals.__all__
    names += [name for name in dir(celery_dblock.SingletonTask) if name.startswith("lock_")]
    names += [f"dblock_{name}" for name in Settings.__annotations__]
    assert [name for name in names if not re.search(rf"`(task\.)?{name}\b", reference)] == []


def prose_of(page):
    """A page without its code blocks, in which a comment looks like a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ +(.+)", re.sub(r"\]\([^)]*\)", "", prose_of(page)), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings)
    return {f"{anchor}-{number}" if number else anchor for anchor, count in counts.items() for number in range(count)}


def broken_links_of(page):
    # A target with a colon is a URL.
    for target in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        if not linked.exists() or (anchor and linked.suffix == ".md" and anchor not in anchors_of(linked)):
            yield target


def test_links_between_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert [f"{page.relative_to(ROOT)}: {target}" for page in pages for target in broken_links_of(page)] == []


def test_a_link_to_a_missing_page_or_heading_is_noticed(tmp_path):
    good = ["page.md", "#the-stores-clock", "page.md#the-stores-clock-1", "https://example.invalid/#nowhere"]
    bad = ["other.md", "#a-comment", "page.md#the-stores-clock-2"]
    links = " ".join(f"[`text`]({target})" for target in good + bad)
    (page := tmp_path / "page.md").write_text("## The `store`'s clock\n" * 2 + f"```sh\n# A comment\n```\n{links}")
    assert list(broken_links_of(page)) == bad

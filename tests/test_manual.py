"""The links in the Markdown files, and the source files that they name, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_FOLDERS = (
    "vllm_plugin_lowbit",
    "csrc",
    "tests",
    "benchmarks",
    "examples",
    "maintenance",
    ".ci",
)
SOURCE_SUFFIXES = (".py", ".pyi", ".h", ".cpp", ".cu", ".cuh")

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
PATH_IN_BACKTICKS = re.compile(r"`([\w.][\w./-]*)`")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = HEADING.findall(prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def is_source_path(text):
    """A page also names a model's files, hub repositories and what a build makes."""
    if text.startswith(("../", "build/")) or text.endswith(".so"):
        return False
    folder, slash, _ = text.partition("/")
    return text.endswith((*SOURCE_SUFFIXES, "/")) or (bool(slash) and folder in SOURCE_FOLDERS)


@pytest.fixture(scope="module")
def source_paths():
    """A page may leave out the first folders of a path, so this has every ending of each."""
    inside = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    # A folder that was moved may leave its compiled files behind.
    files = [path for path in inside if path.is_file() and "__pycache__" not in path.parts]
    paths = {path.relative_to(ROOT) for path in (*files, *ROOT.iterdir())}
    paths |= {folder for path in paths for folder in path.parents}
    return {Path(*path.parts[first:]) for path in paths for first in range(len(path.parts))}


@every_page
def test_links_resolve(page):
    links = RELATIVE_LINK.findall(prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


@every_page
def test_source_paths_exist(page, source_paths):
    named = filter(is_source_path, PATH_IN_BACKTICKS.findall(prose_of(page)))
    assert [path for path in named if Path(path) not in source_paths] == []

"""Each Python block of the docs runs as a module on its own. One that starts with `# fragment` is only parsed."""

import ast
import multiprocessing
import re
from textwrap import dedent
from urllib.parse import unquote

import pytest

from tests.support import examples
from tests.support.schema import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *```$", re.MULTILINE)


def python_blocks():
    for page in PAGES:
        text = page.read_text()
        for block in FENCE.finditer(text):
            if block[1] == "python":
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(dedent(block[2]), id=f"{page.name}:{line}")


def failure_of(source, folder):
    if source.startswith("# fragment"):
        compile(source, "fragment", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | ast.PyCF_ONLY_AST)
        return None
    path, log = folder / "test_example.py", folder / "output"
    path.write_text(source)
    # Forked from a process that has done the slow imports, and nothing else.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "mcp_cluster.testing", "mcp_cluster.worker.asgi"])
    process = context.Process(target=examples.run, args=(path, log))
    process.start()
    try:
        process.join(90)
        return None if process.exitcode == 0 else f"exit code {process.exitcode}\n{log.read_text()}"
    finally:
        process.kill()


@pytest.mark.parametrize("source", list(python_blocks()))
def test_an_example_runs(source, tmp_path):
    if failure := failure_of(source, tmp_path):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing", "NameError"),
        ("from mcp_cluster import Server\nclass A(Server):\n    resources = 1", "cannot be compiled"),
        ("async def test_it():\n    raise KeyError('it ran')", "KeyError: 'it ran'"),
    ],
    ids=["module", "server", "test"],
)
def test_a_broken_example_is_caught(source, cause, tmp_path):
    assert cause in failure_of(source, tmp_path)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []

import pytest

from tests.support.processes import run_cli

BROKEN = """
from mcp_cluster import Mcp, Resource, Server

class Blank(Resource):
    pass

class Shelf(Server):
    resources = (Blank,)

Mcp.web("/mcp", Shelf)
"""


def test_it_shows_each_item_with_its_access_and_class_and_needs_no_redis():
    done = run_cli("list", "tests/apps/bureau_mounted.py")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert "Bureau 1.0.0 (/mcp, stdio bureau)" in done.stdout, done.stderr
    assert ["resource", "owner", "bureau://owner", "authorize", "OwnerResource"] in rows
    assert ["template", "note", "notes://{id}{?times}", "open", "NoteResource"] in rows
    assert ["prompt", "memo", "to", "open", "MemoPrompt"] in rows
    assert "drawer opened" not in done.stderr


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (BROKEN, ["Blank: needs exactly one of uri", "Blank: needs a handle method"]),
        ("", ["registers no server"]),
        (None, ["There is no module 'routes'"]),
    ],
    ids=["faults", "empty", "missing"],
)
def test_what_is_wrong_with_the_module_is_said_without_a_traceback(source, messages, tmp_path):
    if source is not None:
        (tmp_path / "routes.py").write_text(source)
    done = run_cli("list", "routes", cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert all(message in done.stderr for message in messages)

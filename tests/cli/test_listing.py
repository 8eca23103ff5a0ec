import subprocess
import sys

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


SHELF = """
from mcp_cluster import Mcp, Server
from naming import NAME

Mcp.web("/mcp", type("Shelf", (Server,), {"name": NAME}))
"""


def test_a_file_in_a_folder_imports_its_neighbours(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/routes.py").write_text(SHELF)
    (tmp_path / "sub/naming.py").write_text("NAME = 'Books'")
    assert "Books 1.0.0" in run_cli("list", "sub/routes.py", cwd=tmp_path).stdout


def test_a_file_with_a_standard_modules_name_is_refused_as_that(tmp_path):
    (tmp_path / "calendar.py").write_text(SHELF)
    assert "name of Python's own module calendar" in run_cli("list", str(tmp_path / "calendar.py")).stderr


def test_a_script_that_is_imported_as_well_is_told_so(tmp_path):
    (tmp_path / "naming.py").write_text("NAME = 'Books'")
    (tmp_path / "main.py").write_text(f"{SHELF}import main")
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "run as a script and also imported" in done.stderr

import os
import re
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.processes import run_python, running
from tests.support.schema import ROOT
from tests.support.wire import Stream

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_one_typed_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "mcp_cluster/py.typed" in names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"mcp_cluster"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_and_publishes_outside_the_checkout(source, wheel, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/mcp-cluster"
    # The dependencies are borrowed. A path in a .pth file does not bring along the editable install's own .pth.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    target = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", target], check=True, cwd=tmp_path)
    home = subprocess.check_output([python, "-c", "import mcp_cluster as m; print(m.__file__)"], cwd=tmp_path)
    assert home.decode().startswith(str(packages))

    (tmp_path / "shop.py").write_text((ROOT / "tests/apps/shop.py").read_text())
    with running([command, "serve", "shop", "--port", "0"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as serve:
        said = "".join(serve.stdout.readline() for _ in range(3))
        with Stream(re.search(r"http://\S+", said)[0], "orders://1") as stream:
            env = os.environ | {"MCP_REDIS_URL": re.search(r"unix://\S+", said)[0]}
            subprocess.run([command, "publish", "Shop", "orders://1"], env=env, cwd=tmp_path, check=True)
            assert stream.next_uri() == "orders://1"


def test_publishing_loads_no_server(shop):
    code = """
import sys
from mcp_cluster import Mcp, McpResponse, Resource, Server
Mcp.blocking.resourceUpdated("Shop", "orders://1")
print(sorted({"starlette", "uvicorn", "uvloop", "rich"} & sys.modules.keys()))
"""
    assert run_python(code, shop.env) == "[]\n"


def test_every_public_name_can_be_imported():
    assert run_python("from mcp_cluster import *; print(Tool.__name__)") == "Tool\n"

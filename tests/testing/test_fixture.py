"""The cluster fixture, in a project laid out as a user's is."""

import shutil
import subprocess
import sys

import psutil

from tests.support.processes import run_python
from tests.support.schema import ROOT

CONFTEST = """
from mcp_cluster.testing import cluster_fixture

cluster = cluster_fixture("operated", workers=2)
"""

TESTS = """
import os
from mcp_cluster import Mcp
from mcp_cluster.cli.stream import read_stream
from mcp_cluster.protocol.client import listen_params

seen = []

def test_a_job_reaches_every_worker(cluster):
    streams = [read_stream(url, listen_params(["ops://pid/1"], False), {}, 20) for url in cluster.urls]
    assert len([next(stream) for stream in streams]) == 2
    Mcp.blocking.resourceUpdated("Ops", "ops://pid/1")
    assert {next(stream)["params"]["uri"] for stream in streams} == {"ops://pid/1"}
    assert os.environ["MCP_REDIS_URL"] == cluster.redis_url
    seen.append(cluster)

def test_other_tests_are_left_alone():
    assert "MCP_REDIS_URL" not in os.environ
    assert (Mcp._publisher, Mcp.settings.namespace) == (None, "production")

def test_it_is_shared_and_fails_on_purpose(cluster):
    assert cluster is seen[0]
    cluster.workers[0].stop()
    raise RuntimeError("on purpose")

def test_a_damaged_cluster_is_replaced(cluster):
    assert [worker.process.poll() for worker in cluster.workers] == [None, None]
    assert [worker.process.poll() for worker in seen[0].workers] == [0, 0]
    open("pids", "w").write(" ".join(str(worker.process.pid) for worker in cluster.workers))
"""


def run_pytest(folder):
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110).stdout


def test_users_get_real_workers_that_their_own_job_code_reaches(tmp_path):
    (tmp_path / "src").mkdir()
    shutil.copy(ROOT / "tests/apps/operated.py", tmp_path / "src")
    (tmp_path / "pytest.ini").write_text("[pytest]\npythonpath = src\n")
    (tmp_path / ".env").write_text("MCP_REDIS_URL=unix:///nonexistent\nMCP_NAMESPACE=production\nMCP_LOG_FORMAT=json\n")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_app.py").write_text(TESTS)
    output = run_pytest(tmp_path)
    assert "1 failed, 3 passed in" in output, output
    assert "RuntimeError: on purpose" in output
    assert "Draining" in output
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_importing_the_testing_package_does_not_need_pytest():
    assert run_python("import sys, mcp_cluster.testing; print('pytest' in sys.modules)").strip() == "False"


STRAY = """
from mcp_cluster import McpApp, Server

app = McpApp(namespace="production")
app.web("/mcp", type("Shop", (Server,), {}))
"""


def test_workers_that_choose_a_bus_of_their_own_fail_the_test_before_it_runs(tmp_path):
    (tmp_path / "operated.py").write_text(STRAY)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_app.py").write_text("def test_it(cluster): pass")
    output = run_pytest(tmp_path)
    assert "1 error in" in output
    assert "did not join the test's own Redis and namespace" in output

import sys
from subprocess import PIPE

import psutil
import pytest

from mcp_cluster.testing import LocalCluster
from tests.security.workers import connect, raw_request
from tests.support.deployments import Standalone
from tests.support.processes import gone, running
from tests.support.proxy import Proxy
from tests.support.schema import ROOT
from tests.support.waiting import wait_until
from tests.support.wire import Stream


def test_after_catching_up_a_new_listener_hears_nothing_of_earlier_publishes(shop):
    shop.mcp.blocking.resourceUpdated("Shop", [f"orders://%C3%A9{number}" for number in range(30_000)], "orders://old")
    shop.catchUp()
    for url in shop.urls:
        with Stream(url, "orders://old", "orders://end") as stream:
            shop.mcp.blocking.resourceUpdated("Shop", "orders://end")
            assert stream.uris_before("orders://end") == []
        shop.catchUp()


def test_catching_up_fails_while_a_worker_that_beats_hears_nothing():
    with (
        Standalone() as redis,
        Proxy(redis.master.port) as proxy,
        LocalCluster("tests.apps.shop", 0, redis_url=f"redis://127.0.0.1:{redis.master.port}", cwd=ROOT) as cluster,
    ):
        cluster.addWorker(env={"MCP_REDIS_URL": f"redis://127.0.0.1:{proxy.port}"})
        with proxy.swallowing(b"probe"), pytest.raises(TimeoutError, match="did not catch up"):
            cluster.catchUp(timeout=0.5)
        cluster.catchUp()


BUSY = """
import pathlib, time
from mcp_cluster import Mcp, Resource, Server

class Stuck(Resource):
    uri = "busy://stuck"

    def handle(self):
        pathlib.Path("began").touch()
        time.sleep(60)

Mcp.web("/mcp", type("Busy", (Server,), {"resources": (Stuck,)}))
"""


def test_a_worker_whose_handler_threads_are_all_busy_still_catches_up(redis_url, tmp_path):
    (tmp_path / "busy.py").write_text(BUSY)
    with (
        LocalCluster("busy", 1, redis_url=redis_url, env={"MCP_THREADS": "1"}, cwd=tmp_path) as cluster,
        connect(cluster.urls[0]) as connection,
    ):
        connection.sendall(raw_request("resources/read", {"uri": "busy://stuck"}))
        wait_until((tmp_path / "began").exists)
        cluster.catchUp()


OWNER = """
import socket
from mcp_cluster.testing import LocalCluster

socket.setdefaulttimeout(30)
with LocalCluster("tests.apps.shop", 1):
    print(flush=True)
    input()
"""


def test_nothing_outlives_an_owner_that_is_killed():
    with running([sys.executable, "-c", OWNER], stdin=PIPE, stdout=PIPE) as owner:
        assert owner.stdout.readline()
        started = psutil.Process(owner.pid).children(recursive=True)
        assert len(started) >= 3  # serve, its worker and Redis
        owner.kill()
        wait_until(lambda: gone(started))

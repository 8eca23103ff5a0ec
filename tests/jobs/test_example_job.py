import subprocess
import sys

from mcp_cluster.testing import LocalCluster
from tests.support.processes import run_python, running
from tests.support.schema import ROOT
from tests.support.wire import Stream

UNANNOUNCED = """
import asyncio
from workers.store import open_store

async def main():
    async for store in open_store():
        await store.move(await store.place("kettle"), "delivered")

asyncio.run(main())
"""


def test_the_job_announces_what_a_crashed_one_left_unsaid_and_stops_cleanly():
    with LocalCluster("workers.routes", 1, cwd=ROOT) as cluster, Stream(cluster.urls[0], "orders://1") as stream:
        run_python(UNANNOUNCED, cluster.env)
        with running([sys.executable, "-m", "workers.job"], cluster.env, stderr=subprocess.PIPE) as job:
            assert stream.next_uri() == "orders://1"
            job.terminate()
            assert (job.stderr.read(), job.wait()) == (b"", 0)

"""A failover behind one address, as with a managed Redis. There is no witness to ask."""

import pytest

from tests.support import faults
from tests.support.deployments import Standalone, until
from tests.support.hosting import fresh_uri, hear_all, job, workers_on
from tests.support.wire import Stream


@pytest.fixture
def redis():
    with Standalone() as deployment:
        yield deployment


@pytest.fixture
def cluster(redis):
    with workers_on(redis.url) as workers:
        workers.mcp.blocking.resourceUpdated("Shop", fresh_uri())  # Its job now has a connection to the old master.
        yield workers


def test_a_job_that_finds_no_worker_on_the_old_master_dials_again(redis, cluster):
    with faults.moved_address(redis) as old:
        old("CLIENT", "KILL", "TYPE", "pubsub")
        until(lambda: "The bus is back" in cluster.workers[0].output)
        with Stream(cluster.urls[0], uri := fresh_uri()) as stream:
            cluster.mcp.blocking.resourceUpdated("Shop", uri)
            hear_all(stream, uri)


def test_a_job_leaves_a_demoted_master_that_keeps_its_connection_open(redis, cluster):
    with Stream(cluster.urls[0], uri := fresh_uri()) as stream:
        with faults.moved_address(redis):
            pass
        hear_all(stream, uri)
    with Stream(cluster.urls[0], uri := fresh_uri()) as stream:
        cluster.mcp.blocking.resourceUpdated("Shop", uri)
        hear_all(stream, uri)


def test_workers_split_between_two_masters_all_catch_up_when_the_old_one_is_demoted(redis, cluster):
    first, second = fresh_uri(), fresh_uri()
    with faults.moved_address(redis):
        on_old, on_new = Stream(cluster.urls[0], first), Stream(cluster.addWorker().url, second)
        job(redis.url).resourceUpdated("Shop", first)
        cluster.mcp.blocking.resourceUpdated("Shop", second)
    with on_old, on_new:
        hear_all(on_old, first)
        hear_all(on_new, second)

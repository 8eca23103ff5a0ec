from concurrent.futures import ThreadPoolExecutor

import pytest

from mcp_cluster import BusRefusedError, BusUnavailableError
from tests.support import faults
from tests.support.deployments import LAYOUT, Sentinel, until
from tests.support.hosting import bus_is, fresh_uri, hear_all, job, paused, workers_on
from tests.support.waiting import wait_until
from tests.support.wire import Stream


@pytest.fixture(scope="module")
def deployment():
    with Sentinel() as sentinel:
        yield sentinel


@pytest.fixture
def redis(deployment):
    deployment.settle()
    return deployment


@pytest.fixture(scope="module")
def cluster(deployment):
    with workers_on(deployment.url) as workers:
        yield workers


def test_a_publish_during_a_failover_by_crash_is_announced(redis, cluster):
    changed, untouched = fresh_uri(), fresh_uri()
    with Stream(cluster.urls[0], changed, untouched) as stream, ThreadPoolExecutor() as pool:
        with faults.sentinel_failover_by_crash(redis):
            publish = pool.submit(job(redis.url).resourceUpdated, "Shop", changed)
        publish.result()
        hear_all(stream, changed, untouched)


def test_after_a_failover_by_command_neither_a_worker_nor_a_job_stays_on_the_deposed_master(redis, cluster):
    [url], missed, uri, old, publisher = cluster.urls, fresh_uri(), fresh_uri(), redis.master, job(redis.url)

    def sequence(node):
        return int(node("HGET", LAYOUT.state, "server:shop"))

    wait_until(lambda: bus_is("up", url))
    publisher.resourceUpdated("Shop", fresh_uri())
    with Stream(url, missed) as stream, faults.sentinel_failover_by_command(redis):
        with paused(url):
            new = until(lambda: (master := redis.master) is not old and master)
            job(redis.url).resourceUpdated("Shop", missed)
        hear_all(stream, missed)
        until(lambda: faults.channels(new) and not faults.channels(old))
        with Stream(url, uri) as later:
            before = sequence(old), sequence(new)
            publisher.resourceUpdated("Shop", uri)
            # The deposed master took the write, and the publish did not return on the strength of that.
            assert sequence(old) > before[0]
            assert sequence(new) > before[1]
            hear_all(later, uri)


def test_an_unknown_service_is_named(deployment):
    with pytest.raises(BusRefusedError, match="knows no master named 'mian'"):
        job(deployment.url.replace("/main", "/mian")).resourcesChanged("Shop")


# Last, since a sentinel that has been frozen does nothing of its own accord for 30 s.
def test_one_silent_sentinel_changes_nothing_and_two_stop_the_bus(redis, cluster):
    [url], uri = cluster.urls, fresh_uri()
    with Stream(url, uri) as stream, redis.sentinels[0].frozen():
        job(redis.url).resourceUpdated("Shop", uri)
        hear_all(stream, uri)
        with redis.sentinels[1].down():
            with pytest.raises(BusUnavailableError, match="No majority of the sentinels"):
                job(redis.url, 0.1).resourceUpdated("Shop", uri)
            wait_until(lambda: bus_is("down", url))
        hear_all(stream, uri)

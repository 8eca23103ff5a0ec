from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mcp_cluster import BusRefusedError, BusUnavailableError
from tests.support import faults
from tests.support.deployments import HOST, LAYOUT, Cluster, until
from tests.support.hosting import assert_no_loss, bus_is, fresh_uri, hear_all, job, workers_on
from tests.support.waiting import wait_until
from tests.support.wire import Stream


@pytest.fixture(scope="module")
def deployment():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(deployment):
    with workers_on(deployment.url) as workers:
        yield workers


@pytest.fixture
def redis(deployment, cluster):
    deployment.settle()
    until(lambda: faults.channels(deployment.master) and bus_is("up", cluster.urls[0]))
    return deployment


@pytest.mark.parametrize("fault", [faults.slot_migration, faults.cluster_failover_by_command])
def test_a_publish_to_the_new_owner_before_the_worker_has_moved_is_announced(redis, cluster, fault):
    assert_no_loss(cluster, fault(redis))


@pytest.mark.parametrize("fault", [faults.slot_migration, faults.cluster_failover_by_crash])
def test_a_publish_in_mid_fault_waits_and_is_announced(redis, cluster, fault):
    changed, untouched = fresh_uri(), fresh_uri()
    with Stream(cluster.urls[0], changed, untouched) as stream, ThreadPoolExecutor() as pool:
        gaps = cluster.workers[0].output.count("The bus is down")
        with fault(redis):
            publish = pool.submit(job(redis.url).resourceUpdated, "Shop", changed)
            wait_until(lambda: cluster.workers[0].output.count("The bus is down") > gaps)
        publish.result()
        hear_all(stream, changed, untouched)


@pytest.fixture
def patient(redis):
    """Nodes that go on taking writes while they are cut off."""
    [_, usual] = redis.master("CONFIG", "GET", "cluster-node-timeout")
    for node in redis.nodes:
        node("CONFIG", "SET", "cluster-node-timeout", 60_000)
    yield redis
    for node in redis.nodes:
        node("CONFIG", "SET", "cluster-node-timeout", usual)


def test_a_write_to_a_deposed_master_is_not_taken_for_a_publish(patient, cluster):
    redis, publisher, hasty = patient, job(patient.url), job(patient.url, 0.1)
    old, new = redis.master, redis.replica

    def sequence(node):
        return int(node("HGET", LAYOUT.state, "server:shop"))

    for each in (publisher, hasty):
        each.resourceUpdated("Shop", fresh_uri())
    with faults.cluster_takeover_in_a_partition(redis):
        until(lambda: faults.channels(new) and not faults.channels(old))
        with Stream(cluster.urls[0], uri := fresh_uri()) as stream:
            before = sequence(old), sequence(new)
            publisher.resourceUpdated("Shop", uri)
            assert sequence(old) > before[0]
            assert sequence(new) > before[1]
            hear_all(stream, uri)
        # A job on the deposed master's side of the partition reaches no witness that counts.
        with ExitStack() as stack:
            for node in set(redis.nodes) - {old}:
                stack.enter_context(node.frozen())
            with pytest.raises(BusUnavailableError):
                hasty.resourceUpdated("Shop", uri)
            assert sequence(old) == before[0] + 2


@pytest.mark.parametrize("database", ["", "/3"])
def test_a_cluster_behind_a_plain_url_is_named(redis, database):
    with pytest.raises(BusRefusedError, match=r"is a cluster.*redis\+cluster://"):
        job(f"redis://{HOST}:{redis.other_masters()[0].port}{database}").resourcesChanged("Shop")


def test_one_seed_under_another_name_is_enough(redis, cluster):
    with Stream(cluster.urls[0], uri := fresh_uri()) as stream:
        job(f"redis+cluster://localhost:{redis.replica.port}").resourceUpdated("Shop", uri)
        hear_all(stream, uri)

import pytest

from mcp_cluster.testing import LocalCluster
from tests.hosts.session import KEY, NAMESPACE
from tests.support.schema import ROOT


@pytest.fixture(scope="session")
def desk(redis_url):
    """Three workers of tests.apps.desk."""
    env = {"MCP_SECRET_KEY": KEY, "MCP_NAMESPACE": NAMESPACE, "MCP_MAX_URIS_PER_LISTEN": "20", "MCP_MAX_REQUESTS": "40"}
    with LocalCluster("tests.apps.desk", 3, redis_url=redis_url, env=env, cwd=ROOT) as cluster:
        yield cluster

"""For testing servers: a client in the same process, and a cluster of real workers."""

from mcp_cluster.testing.client import Client, Subscription
from mcp_cluster.testing.cluster import LocalCluster
from mcp_cluster.testing.fixture import cluster_fixture

__all__ = ["Client", "LocalCluster", "Subscription", "cluster_fixture"]

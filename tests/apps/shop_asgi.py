import tests.apps.shop  # noqa: F401
from mcp_cluster import Mcp

app = Mcp.asgi()

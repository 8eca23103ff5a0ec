from mcp_cluster import Mcp
from workers.servers import OrdersServer

Mcp.web("/mcp", OrdersServer)
Mcp.local("orders", OrdersServer)

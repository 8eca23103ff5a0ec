from mcp_cluster.cli import main

main(prog_name="mcp-cluster")

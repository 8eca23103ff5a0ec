"""mcp_cluster measured beside its peers. Run `python -m benchmarks --help`."""

"""JSON-RPC, errors, frames and URIs. No I/O."""

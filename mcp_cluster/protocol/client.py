"""Requests as a client writes them, for the tools that talk to workers."""

from base64 import b64encode

from mcp_cluster.protocol import jsonrpc, meta
from mcp_cluster.protocol.jsonrpc import Json, RequestId


def encode_request(id: RequestId, method: str, params: Json, capabilities: Json | None = None) -> bytes:
    fields = {meta.PROTOCOL_VERSION: meta.VERSION, meta.CLIENT_CAPABILITIES: capabilities or {}}
    return jsonrpc.encode_request(id, method, {**params, "_meta": fields | params.get("_meta", {})})


def request_headers(method: str, name: str | None = None) -> dict[str, str]:
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": meta.VERSION,
        "Mcp-Method": method,
    }
    if name is not None:
        plain = name.isascii() and name.isprintable() and name == name.strip() and not name.startswith("=?")
        headers["Mcp-Name"] = name if plain else f"=?base64?{b64encode(name.encode()).decode()}?="
    return headers


def listen_params(uris: list[str], lists: bool) -> Json:
    wanted: Json = {"resourceSubscriptions": uris} if uris else {}
    if lists:
        wanted |= dict.fromkeys(meta.LIST_FILTERS, True)
    return {"notifications": wanted}

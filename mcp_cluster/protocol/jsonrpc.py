"""JSON-RPC messages, read and written.

A message is one object. An id is a string of at most 256 characters, or an integer that a double holds exactly.
"""

from typing import Any

import orjson

from mcp_cluster.protocol import json
from mcp_cluster.protocol.errors import INVALID_REQUEST, PARSE_ERROR, McpError

Json = dict[str, Any]
RequestId = str | int

_LARGEST_EXACT = 2**53 - 1
_LONGEST_ID = 256


def is_id(value: object) -> bool:
    if type(value) is int:
        return -_LARGEST_EXACT <= value <= _LARGEST_EXACT
    return type(value) is str and len(value) <= _LONGEST_ID


def parse(body: bytes, max_depth: int) -> Json:
    """Read an object whose id, if any, is safe to echo. `check` does the rest."""
    try:
        message = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "depth limit" in error.msg:
            raise _too_deep(max_depth) from None
        raise McpError(f"The body is not valid JSON: {error}.", PARSE_ERROR) from None
    if type(message) is not dict:
        raise McpError("Send one JSON-RPC object. Batches are not supported.", INVALID_REQUEST)
    if "id" in message and not is_id(message["id"]):
        raise McpError(
            f"The id must be an integer within ±(2^53 - 1), or a string of up to {_LONGEST_ID} characters.",
            INVALID_REQUEST,
        )
    if body.count(b"{") + body.count(b"[") > max_depth and _deeper_than(message, max_depth):
        raise _too_deep(max_depth)
    return message


def check(message: Json) -> None:
    if message.get("jsonrpc") != "2.0":
        raise McpError('The "jsonrpc" field must be "2.0".', INVALID_REQUEST)
    if "method" not in message and "id" in message and ("result" in message or "error" in message):
        return
    if type(message.get("method")) is not str:
        raise McpError('The "method" field must be a string.', INVALID_REQUEST)
    if type(message.setdefault("params", {})) is not dict:
        raise McpError('The "params" field must be an object.', INVALID_REQUEST)


def _too_deep(max_depth: int) -> McpError:
    return McpError(f"The message is nested too deeply (MCP_MAX_DEPTH={max_depth}).", INVALID_REQUEST)


def _deeper_than(message: Json, limit: int) -> bool:
    level: list[Any] = [message]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    return bool(level)


def encode_request(id: RequestId, method: str, params: Json) -> bytes:
    return orjson.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def encode_result(id: RequestId, result: Json) -> bytes:
    return orjson.dumps({"jsonrpc": "2.0", "id": id, "result": result})


def encode_error(id: RequestId | None, error: McpError) -> bytes:
    body: Json = {"code": error.code, "message": error.message}
    if error.data is not None:
        body["data"] = error.data
    return json.dumps({"jsonrpc": "2.0", **({} if id is None else {"id": id}), "error": body})


def encode_notification(method: str, params: Json) -> bytes:
    return orjson.dumps({"jsonrpc": "2.0", "method": method, "params": params})

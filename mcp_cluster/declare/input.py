"""Asking the client for more before a request can finish."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mcp_cluster.protocol.jsonrpc import Json


@dataclass(frozen=True, slots=True)
class InputRequiredResult:
    """The handler runs again, on any worker, with `request.input_responses` and `request.request_state`."""

    input_requests: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    request_state: Any = None


class InputRequest:
    """Builders for the values of `InputRequiredResult.input_requests`."""

    @staticmethod
    def elicitation(message: str, schema: Mapping[str, Any]) -> Json:
        return {"method": "elicitation/create", "params": {"message": message, "requestedSchema": schema}}

    @staticmethod
    def url(message: str, url: str) -> Json:
        """Send the user to a page, for what must not pass through the client, such as a password."""
        return {"method": "elicitation/create", "params": {"mode": "url", "message": message, "url": url}}

    @staticmethod
    def sampling(messages: str | Sequence[Mapping[str, Any]], max_tokens: int = 1024, **params: Any) -> Json:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": {"type": "text", "text": messages}}]
        return {
            "method": "sampling/createMessage",
            "params": {"messages": messages, "maxTokens": max_tokens, **params},
        }

    @staticmethod
    def roots() -> Json:
        return {"method": "roots/list", "params": {}}

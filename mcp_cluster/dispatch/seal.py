"""State that a client carries between workers: cursors, request state and session ids.

A token is `v1.` and the URL-safe Base64 of AES-SIV over `[expires_at, value]`. The client can neither read nor change
it, and it opens only for the same binding: its purpose, server, caller and so on.
"""

import binascii
import hashlib
import hmac
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from mcp_cluster.protocol import json

_VERSION = "v1."
# Padding hides the exact length of what is inside.
_BLOCK = 32


class BrokenSeal(Exception):
    """Its message completes a sentence about the token."""


def _spell(sealed: bytes) -> str:
    return _VERSION + urlsafe_b64encode(sealed).rstrip(b"=").decode()


class Sealer:
    def __init__(self, keys: Sequence[str], namespace: str) -> None:
        """The first key seals. All of them open."""
        derived = [hmac.digest(key.encode(), f"mcp-cluster seal {namespace}".encode(), "sha512") for key in keys]
        self._ciphers = [AESSIV(key) for key in derived]
        self.fingerprints = [hashlib.sha256(key).hexdigest()[:8] for key in derived]

    def seal(self, value: object, binding: Sequence[str], ttl: float) -> str:
        text = json.dumps((round(time.time() + ttl, 3), value))
        return _spell(self._ciphers[0].encrypt(text + b" " * (-len(text) % _BLOCK), [orjson.dumps(binding)]))

    def open(self, token: object, binding: Sequence[str]) -> Any:
        sealed = b""
        if isinstance(token, str):
            with suppress(binascii.Error, ValueError):
                sealed = urlsafe_b64decode(token.removeprefix(_VERSION) + "==")
        # The decoder skips stray characters, so an edited token could otherwise pass.
        for cipher in self._ciphers if sealed and _spell(sealed) == token else ():
            with suppress(InvalidTag, ValueError):
                expires_at, value = orjson.loads(cipher.decrypt(sealed, [orjson.dumps(binding)]))
                if expires_at < time.time():
                    raise BrokenSeal("has expired")
                return value
        raise BrokenSeal("was not issued for this request and caller")

"""Every limit and default. Each field is read from `MCP_<NAME>`, in the environment or in `.env`."""

import logging
import os
import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MEMORY_URL = "memory://"
NO_SECRET_KEY = (
    "MCP_SECRET_KEY is not set, so one worker could not read another's cursors. Make a key with `mcp-cluster key`, "
    "and give the same one to every worker."
)
MIB = 1024 * 1024

_WEB_ADDRESS = re.compile(r"[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/[\w.~%@:+=/-]*)?", re.ASCII | re.I)


class ConfigurationError(Exception):
    """The process is set up wrongly. The message gives the fix."""


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _strong(key: str) -> str:
    if len(key) < 32 or len(set(key)) < 8:
        raise ValueError("too weak: it needs 32 or more random characters. Make one with `mcp-cluster key`")
    return key


def _web_address(text: str) -> str:
    if not _WEB_ADDRESS.fullmatch(text):
        raise ValueError(f"{text!r} needs a scheme and one exact host in ASCII, as in https://app.example")
    return text.rstrip("/")


def _origin(text: str) -> str:
    """Spell an origin as browsers send it."""
    parts = urlsplit(_web_address(text).lower())
    if parts.path:
        raise ValueError(f"an origin has no path: write {parts.scheme}://{parts.netloc}")
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


Key = Annotated[str, AfterValidator(_strong)]
Origin = Annotated[str, AfterValidator(_origin)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MCP_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        dotenv_filtering="match_prefix",
        extra="ignore",
        frozen=True,
        allow_inf_nan=False,
    )

    # The cluster
    redis_url: str | None = Field(None, repr=False)
    namespace: str = Field("default", pattern=r"^[A-Za-z0-9_.:-]{1,64}$")
    secret_key: Key | None = Field(None, repr=False)
    old_secret_keys: Annotated[tuple[Key, ...], NoDecode, BeforeValidator(_split)] = Field((), repr=False)
    publish_timeout: PositiveFloat = 10
    bus_grace: PositiveFloat = 30

    # HTTP
    allowed_origins: Annotated[tuple[Origin, ...], NoDecode, BeforeValidator(_split)] = ()
    public_url: Annotated[str, AfterValidator(_web_address)] | None = None
    keep_alive: PositiveFloat = 15
    drain_timeout: PositiveFloat = 12
    drain_delay: NonNegativeFloat = 0

    # Lifetimes
    cursor_ttl: PositiveFloat = 3600
    request_state_ttl: PositiveFloat = 900
    session_ttl: PositiveFloat = 86_400
    reverify_interval: PositiveFloat = 180

    # Limits
    max_body_bytes: PositiveInt = MIB
    max_header_bytes: PositiveInt = 64 * 1024
    request_timeout: PositiveFloat = 30
    max_depth: PositiveInt = Field(64, le=200)
    max_uri_length: PositiveInt = 8192
    max_uris_per_listen: PositiveInt = 1024
    max_listeners: PositiveInt = 50_000
    max_listeners_per_subject: PositiveInt = 1000
    max_requests: PositiveInt = 2000
    handler_timeout: PositiveFloat = 120
    access_timeout: PositiveFloat = 10
    max_response_bytes: PositiveInt = 32 * MIB
    session_bytes_per_caller: PositiveInt = 16 * MIB
    rate_limit: PositiveFloat = 200
    write_timeout: PositiveFloat = 30
    page_size: PositiveInt = 200
    threads: PositiveInt = 100

    # Seeing the cluster
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = Field(None, ge=1, le=65535)

    @model_validator(mode="before")
    @classmethod
    def _trim(cls, values: dict[str, Any]) -> dict[str, Any]:
        trimmed = {name: v.strip() if isinstance(v, str) else v for name, v in values.items()}
        return {name: value for name, value in trimmed.items() if value not in ("", None)}

    @model_validator(mode="before")
    @classmethod
    def _warn_of_misspellings(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Only a warning, since other programs read MCP_* variables too."""
        known = [f"MCP_{name.upper()}" for name in cls.model_fields]
        for name in {*os.environ, *(f"MCP_{key.upper()}" for key in values)}.difference(known):
            if name.startswith("MCP_") and (close := get_close_matches(name, known, 1, cutoff=0.9)):
                logging.getLogger("mcp_cluster").warning("%r is not a setting. Did you mean %s?", name, close[0])
        return values

    @property
    def longest_stop(self) -> float:
        """The drain, and then time for the services to close."""
        return self.drain_delay + self.drain_timeout + 2.5

    def limit(self, name: str) -> str:
        """Name a limit in a refusal."""
        return f"MCP_{name.upper()}={getattr(self, name):.12g}"


def load_settings(**overrides: Any) -> Settings:
    if unknown := overrides.keys() - Settings.model_fields.keys():
        raise ConfigurationError(f"No such setting: {', '.join(sorted(unknown))}.")
    try:
        return Settings(**overrides)
    except UnicodeDecodeError:
        raise ConfigurationError("The .env file is not UTF-8. Save it as UTF-8.") from None
    except ValidationError as error:
        # Pydantic's own text repeats the value, which may be a secret.
        faults = (
            f"MCP_{str(fault['loc'][0]).upper()}: {fault['msg'].removeprefix('Value error, ')}."
            for fault in error.errors()
        )
        raise ConfigurationError("\n".join(faults)) from None

import os
import secrets
from contextlib import ExitStack, suppress

import click

from mcp_cluster.cli.logs import configure_logging, say
from mcp_cluster.cli.serving.reloading import watching
from mcp_cluster.cli.serving.sockets import listen_on, raise_file_limit
from mcp_cluster.cli.serving.supervisor import Supervisor
from mcp_cluster.events.redis.private import INSTALL_COMMAND, PrivateRedis, find_program
from mcp_cluster.settings import MEMORY_URL, ConfigurationError, load_settings
from mcp_cluster.worker.ledger import folder_for, holding


@click.command()
@click.argument("module")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--workers", type=click.IntRange(1, 1024), default=1, show_default=True)
@click.option("--reload", is_flag=True, help="Replace the workers whenever the code changes. For development.")
def serve(module: str, host: str, port: int, workers: int, reload: bool) -> None:
    """Serve over HTTP the servers that MODULE registers with Mcp.web.

    Without MCP_REDIS_URL, it starts a private Redis for as long as it runs.
    """
    settings = load_settings()
    configure_logging(settings)
    raise_file_limit()
    environment = dict(os.environ)
    with ExitStack() as stack:
        sockets = [stack.enter_context(each) for each in listen_on(host, port, workers)]
        url, redis = settings.redis_url, None
        if url is None and (workers > 1 or find_program()):
            redis = stack.enter_context(PrivateRedis())
            url = redis.url
            say(settings, f"Started a private Redis. Jobs publish to it with:\n  export MCP_REDIS_URL={url}")
        elif url is None:
            url = MEMORY_URL
            say(
                settings,
                "Redis is not installed, so this one worker runs on the memory bus, and no other process can "
                f"publish to it. For more, run `{INSTALL_COMMAND}` or set MCP_REDIS_URL.",
            )
        elif url == MEMORY_URL and workers > 1:
            raise ConfigurationError(f"{MEMORY_URL} cannot join several workers. Unset MCP_REDIS_URL, or name a Redis.")
        environment["MCP_REDIS_URL"] = url
        if settings.secret_key is None and (redis or url == MEMORY_URL):
            environment["MCP_SECRET_KEY"] = secrets.token_hex(32)

        def announce(servers: dict[str, str]) -> None:
            address = f"[{host}]" if ":" in host else host
            for path, name in servers.items():
                place = f"http://{address}:{sockets[0].getsockname()[1]}{path or '/'}"
                say(settings, f"Serving {name} at {place} on {workers} worker{'s' * (workers > 1)}")

        if settings.metrics_port:
            # So that the totals outlast even the only worker. If this fails, the workers say why.
            with suppress(OSError):
                stack.enter_context(holding(folder_for(settings)))
        edits = stack.enter_context(watching(module)) if reload else None
        Supervisor(module, sockets, environment, settings, redis, edits).run(announce)

import secrets

import click


@click.command()
def key() -> None:
    """Print a new value for MCP_SECRET_KEY."""
    click.echo(secrets.token_hex(32))

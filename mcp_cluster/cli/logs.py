"""Logs, for commands that own their process."""

import logging

from mcp_cluster.settings import Settings


def configure_logging(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    logging.getLogger("mcp_cluster").setLevel(settings.log_level.upper())

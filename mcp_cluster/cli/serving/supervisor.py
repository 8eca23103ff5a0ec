"""Starts the workers, replaces those that die, and stops them all."""

import json
import logging
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mcp_cluster.events.redis.private import PrivateRedis
from mcp_cluster.settings import ConfigurationError, Settings

log = logging.getLogger("mcp_cluster")

_POLL = 0.05
_PAUSE_AFTER_FAILED_START = 1.0
_TIME_TO_CLEAN_UP = 2.0


class Child:
    """It reports once on `line`, and exits when `line` closes, so it never outlives the supervisor."""

    def __init__(self, module: str, listening: socket.socket, environment: Mapping[str, str]) -> None:
        self.line, theirs = socket.socketpair()
        with theirs:
            descriptors = [listening.fileno(), theirs.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mcp_cluster.cli.serving.child", module, *map(str, descriptors)],
                env=environment,
                pass_fds=descriptors,
            )
        self.report: dict[str, Any] | None = None
        self.started_at = time.monotonic()

    def read_report(self) -> dict[str, Any]:
        with self.line.makefile("rb") as reader:
            report: dict[str, Any] = json.loads(reader.readline() or '{"error": "A worker died as it started."}')
        self.report = report
        return report


class Supervisor:
    def __init__(
        self,
        module: str,
        sockets: list[socket.socket],
        environment: Mapping[str, str],
        settings: Settings,
        redis: PrivateRedis | None,
    ) -> None:
        self._module = module
        self._sockets = sockets
        self._environment = environment
        self._settings = settings
        self._redis = redis
        self._children: list[Child] = []
        self._signals = 0

    def run(self, announce: Callable[[dict[str, str]], None]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, self._on_signal)
        announced = False
        try:
            for listening in self._sockets:
                self._children.append(Child(self._module, listening, self._environment))
            while not self._signals:
                for report in self._new_reports():
                    if "error" in report and not announced and not self._signals:
                        raise ConfigurationError(report["error"])
                    if "error" in report:
                        log.error("A worker could not start: %s", report["error"])
                    elif not announced and all(child.report for child in self._children):
                        announced = True
                        announce(report["servers"])
                self._replace_the_dead()
        finally:
            self._stop_all()

    def _on_signal(self, number: int, frame: object) -> None:
        # Only a second Ctrl-C cuts the drain short. Process managers may repeat SIGTERM.
        self._signals = self._signals + 1 if number == signal.SIGINT else max(1, self._signals)

    def _new_reports(self) -> Any:
        starting = {child.line: child for child in self._children if child.report is None}
        readable, _, _ = select.select(list(starting), [], [], _POLL if starting else 4 * _POLL)
        return (starting[line].read_report() for line in readable)

    def _replace_the_dead(self) -> None:
        if self._redis and not self._signals:
            self._redis.keep_running()
        for slot, child in enumerate(self._children):
            if child.report is None or child.process.poll() is None or self._signals:
                continue
            if time.monotonic() - child.started_at > _PAUSE_AFTER_FAILED_START:
                log.warning(
                    "Worker %d ended with status %d. Replacing it.", child.process.pid, child.process.returncode
                )
                child.line.close()
                self._children[slot] = Child(self._module, self._sockets[slot], self._environment)

    def _stop_all(self) -> None:
        for child in self._children:
            child.process.terminate()
        for listening in self._sockets:
            listening.close()
        deadline = time.monotonic() + self._settings.drain_delay + self._settings.drain_timeout + _TIME_TO_CLEAN_UP
        for child in self._children:
            while child.process.poll() is None and time.monotonic() < deadline and self._signals < 2:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(_POLL)
            child.process.kill()
            child.process.wait()
            child.line.close()

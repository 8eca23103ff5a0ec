import os
import random
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import cycle, islice

import psutil

from tests.support.schema import ROOT
from tests.support.waiting import wait_until
from tests.support.wire import fetch

_PORTS_A_PROCESS = 1000


def _own_ports():
    """A range for each of pytest's processes, below the kernel's own for port 0 and outgoing connections."""
    number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 15000 + number % 17 * _PORTS_A_PROCESS
    return cycle(random.SystemRandom().sample(range(first, first + _PORTS_A_PROCESS), _PORTS_A_PROCESS))


_ports = _own_ports()


def free_port():
    """Nothing else takes it before its server starts, or while that restarts."""
    for port in islice(_ports, _PORTS_A_PROCESS):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("Every port in this process's range is taken.")


def gone(processes):
    """Whether all of these psutil processes have ended."""
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def run_cli(*arguments, env=None, cwd=ROOT, input=None):
    command = [sys.executable, "-m", "mcp_cluster", *arguments]
    return subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, input=input, capture_output=True, encoding="utf-8", timeout=60
    )


def run_python(code, env=None, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def running(command, env=None, cwd=ROOT, **options):
    with subprocess.Popen(command, env=os.environ | (env or {}), cwd=cwd, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


@contextmanager
def plain_uvicorn(target, *options, env=None, cwd=ROOT):
    """Gives the process, with its `origin`, once it answers at all. No request reaches a mounted app."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", target, "--port", str(port), "--no-access-log", *options]
    with running(command, env, cwd) as process:
        process.origin = f"http://127.0.0.1:{port}"

        def answers():
            assert process.poll() is None, "uvicorn exited"
            with suppress(OSError):
                return fetch(f"{process.origin}/nothing-here")

        wait_until(answers, 60)
        yield process

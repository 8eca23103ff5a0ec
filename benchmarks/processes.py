"""Starting, pinning and measuring processes. Linux only."""

import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
import traceback
from contextlib import closing, suppress

import psutil

PATIENCE = 60  # seconds without progress before a contender has failed


class Failure(Exception):
    """A contender gave a wrong answer, or none."""


def expect(got, wanted, what):
    if got != wanted:
        got, wanted = repr(got), repr(wanted)
        alike = next((n for n, pair in enumerate(zip(got, wanted, strict=False)) if pair[0] != pair[1]), 0)
        start = max(alike - 150, 0)
        raise Failure(f"{what}: wanted {wanted[start:]:.300}, got {got[start:]:.300}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def cpu_clock(pid):
    """The id that clock_getcpuclockid(3) gives.

    It reads the scheduler's run time, as schedstat does, summed over all threads. Unlike a sum over
    /proc/PID/task/*/schedstat, it keeps the time of threads that have exited.
    """
    return (~pid << 3) | 2


class Tree:
    """A process and its descendants, on one core. They are killed on leaving the `with` block."""

    def __init__(self, command, core, *, piped=False):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else self.log,
            stderr=self.log,
            start_new_session=True,
        )
        self.members = []

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.members = self.find_members()
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # any whose parent has died
        self.process.wait()
        with self.log:
            self.log.seek(0)
            if error and (output := self.log.read()[-1500:].decode(errors="replace").strip()):
                error.add_note(f"The end of its log:\n{output}")

    def find_members(self):
        root = psutil.Process(self.process.pid) if self.process.returncode is None else None
        return [root, *root.children(recursive=True)] if root else self.members

    def signal(self, number):
        for member in self.members:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def wait_until(self, ready):
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Failure("it did not start")
            time.sleep(0.02)

    def cpu(self):
        """Microseconds used so far, read once the tree is idle, so that deferred work is counted too."""
        members = self.find_members()
        expect(members, self.members or members, "its processes")
        self.members = members
        deadline = time.monotonic() + 5
        before = None
        while True:
            used = sum(time.clock_gettime_ns(cpu_clock(member.pid)) for member in members)
            running = any(member.status() == psutil.STATUS_RUNNING for member in members)
            if (used == before and not running) or time.monotonic() > deadline:
                return used / 1000
            before = used
            time.sleep(0.005)

    def memory(self):
        """Resident kilobytes."""
        return sum(member.memory_info().rss for member in self.members) / 1024


class Remote:
    """A generator in a process of its own, which has its own limit on open files."""

    def __init__(self, generator, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_step, args=(far_end, generator, arguments))
        self.process.start()
        far_end.close()

    def ask(self):
        self.pipe.send(None)

    def answer(self):
        try:
            value = self.pipe.recv()
        except EOFError:
            raise Failure("the load client died") from None
        if isinstance(value, Failure):
            raise value
        return value

    def close(self):
        self.pipe.close()
        self.process.join()


def _on_stop(handler):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


def _next(steps):
    try:
        return next(steps)
    except Failure as failure:
        return Failure("\n".join([str(failure), *getattr(failure, "__notes__", ())]))
    except Exception as error:
        return Failure("".join(traceback.format_exception(error, limit=-3)).strip())


def _step(pipe, generator, arguments):
    _on_stop(signal.default_int_handler)  # unwind, so that the servers are stopped
    with closing(generator(*arguments)) as steps, suppress(EOFError, OSError, KeyboardInterrupt):
        try:
            while True:
                pipe.recv()
                pipe.send(_next(steps))
        finally:
            _on_stop(signal.SIG_IGN)


def cores():
    """One for the worker, and one for Redis and the clients."""
    available = sorted(os.sched_getaffinity(0))
    if len(available) < 2:
        raise SystemExit("The benchmarks need two cores: one for the worker, and one for its load.")
    return available[-1], available[0]

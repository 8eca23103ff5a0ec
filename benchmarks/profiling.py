"""Where mcp_cluster's worker spends its time in a scenario, sampled from outside by py-spy."""

import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks import rounds
from benchmarks.processes import Failure, Remote

PY_SPY = Path(sys.executable).with_name("py-spy")
SECONDS = 10
ROWS = 20


def sample(pid, work):
    """Counts by the innermost function of the thread that holds the GIL, since py-spy takes idle threads for busy.

    A function's share includes the C and system calls that keep the GIL, as a socket's write does.
    """
    counts = Counter()
    with tempfile.NamedTemporaryFile("r") as output:
        options = ["--rate", "500", "--gil", "--function", "--format", "raw", "--output", output.name]
        with subprocess.Popen([PY_SPY, "record", "--pid", str(pid), *options], stdout=subprocess.DEVNULL) as spy:
            try:
                work()
            finally:
                spy.send_signal(signal.SIGINT)
        for line in output:
            stack, _, count = line.rpartition(" ")
            counts[stack.rpartition(";")[2]] += int(count)
    if not counts:
        raise Failure("py-spy took no samples. It needs the right to trace a process, as root has.")
    return counts


def profiles(name, quick, cores):
    with rounds.serving(name, "ours", quick, cores) as (server, samples):
        next(samples)  # sets up and warms up
        worker = server.tree.find_members()[-1]
        seconds = SECONDS / (rounds.QUICK if quick else 1)
        before = worker.cpu_times()
        server.repeat(lambda: next(samples), seconds / 2)  # apart from the sampling, whose stops cost system time
        after = worker.cpu_times()
        user, system = after.user - before.user, after.system - before.system
        yield system / (user + system or 1), sample(worker.pid, lambda: server.repeat(lambda: next(samples), seconds))


def table(name, quick, cores):
    with closing(Remote(profiles, name, quick, cores)) as remote:
        remote.ask()
        kernel, counts = remote.answer()
    rows = (f"    {count / counts.total():6.1%}  {function}" for function, count in counts.most_common(ROWS))
    return "\n".join([f"{name}: {kernel:.0%} in the kernel. Of {counts.total():,} samples under the GIL:", *rows])

import re
import signal
import subprocess
import sys

import psutil

from tests.support.processes import gone, running
from tests.support.waiting import wait_until


def test_the_demo_shows_updates_on_three_workers_and_leaves_nothing_running():
    with running([sys.executable, "-u", "-m", "workers.demo"], stdout=subprocess.PIPE, text=True) as demo:
        heard = set()
        for line in demo.stdout:
            heard.update(re.findall(r"listener on worker (\d): order 1 ", line))
            if len(heard) == 3:
                break
        assert heard == {"1", "2", "3"}
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert demo.stdout.read().endswith("Stopped.\n")
        assert demo.wait() == 0
    wait_until(lambda: gone(family))

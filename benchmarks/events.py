"""Event scenarios. Each is a generator that sets up, warms up, and then yields one sample a round."""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from itertools import count

import orjson
import redis

from benchmarks.client import bearer
from benchmarks.contenders import CONTENDERS, MCP_CLUSTER
from benchmarks.crowd import Crowd
from benchmarks.processes import PATIENCE, Failure, Remote, expect
from benchmarks.requests import STRIDE, doc, requests
from benchmarks.servers.shape import BARRED, CHANNEL, SERVER
from benchmarks.sessions import Caller, HttpSession

SHARED = "bench://items/shared"
READS_A_SECOND = 500


def item(name):
    return f"bench://items/{name}"


def check_hook(server):
    barred = HttpSession(server.port, bearer(BARRED))
    request = barred.encode(0, "subscriptions/listen", {"notifications": {"resourceSubscriptions": [SHARED]}})
    _, frame = barred.round_trip(request, lambda lines: next(line for line in lines if line.startswith(b"data:")))
    honoured = orjson.loads(frame[5:])["params"]["notifications"].get("resourceSubscriptions", [])
    expect(honoured, [], "the URIs of a barred user")


def opening_costs(server, crowd, subscriptions):
    """CPU and memory of each listen after the first tenth, which pays for what is set up only once."""
    first = len(subscriptions) // 10
    crowd.listen(subscriptions[:first])
    cpu, memory = server.tree.cpu(), server.tree.memory()
    crowd.listen(subscriptions[first:])
    rest = len(subscriptions) - first
    return {"open": (server.tree.cpu() - cpu) / rest, "memory": (server.tree.memory() - memory) / rest}


def open_and_close(server, subscriptions):
    with closing(server.crowd()) as crowd:
        return opening_costs(server, crowd, subscriptions)


def fan_out(server, listeners, groups=1, uris=1, burst=1, opening=False):
    """Listeners fall into groups (0: one each) of `uris` URIs. An event changes `burst` URIs of one group."""
    groups = groups or listeners
    tree, publish, events = server.tree, server.publisher(), count()
    topics = [[item(f"{group}-{n}") for n in range(uris)] for group in range(groups)]
    subscriptions = [(n, topics[n % groups]) for n in range(listeners)]

    def step():
        event = next(events)
        group = event * STRIDE % groups
        changed = [topics[group][(event + n) % uris] for n in range(burst)]
        audience = crowd.listeners[group::groups]
        publish(*changed)
        crowd.hear(audience, changed)
        return len(audience) * burst

    if server.shape.hook:
        check_hook(server)
    cold = {}
    if opening and CONTENDERS[server.name].jit:
        # The warm-up leaves a large heap that later listeners would fill unseen, so memory comes first.
        cold["memory"] = open_and_close(server, subscriptions)["memory"]
        server.repeat(lambda: open_and_close(server, subscriptions[:500]), server.warm_up / 4)
    with closing(server.crowd()) as crowd:
        opened = opening_costs(server, crowd, subscriptions) | cold
        server.repeat(step, server.warm_up / 4)
        while True:
            crowd.check_silence()
            cpu = tree.cpu()
            frames = sum(server.repeat(step, server.seconds))
            cost = (tree.cpu() - cpu) / frames
            crowd.check_silence()
            yield {"cost": cost, **(opened if opening else {})}


def watched(server, step, listeners=1):
    """Samples of `step(publish, heard)`, where `heard()` waits for the one listener of SHARED."""
    publish = server.publisher()
    with closing(server.crowd()) as crowd:
        crowd.listen((n, [item(n) if n else SHARED]) for n in range(listeners))

        def sample():
            return step(publish, lambda: crowd.hear(crowd.listeners[:1], [SHARED]))

        server.repeat(sample, server.warm_up / 4)
        while True:
            values = server.repeat(sample, server.seconds)
            crowd.check_silence()
            yield {"cost": statistics.fmean(values)}


def unwanted_uris(number):
    return [item(f"unwanted{n}") for n in range(number)]


def unwanted(server, listeners, backlog=False):
    """Worker CPU for a message of one URI. With a backlog it reads many at a time, as a busy worker does."""
    uris = unwanted_uris(5000)  # so many that the wanted event at the end, and the signals, add little to each

    def step(publish, heard):
        cpu = server.tree.cpu()
        if backlog:
            server.tree.signal(signal.SIGSTOP)
        for uri in uris:
            publish(uri)
        publish(SHARED)
        if backlog:
            server.tree.signal(signal.SIGCONT)
        heard()
        return (server.tree.cpu() - cpu) / len(uris)

    return watched(server, step, listeners)


def single_publish(server):
    uris = [*unwanted_uris(199), SHARED]

    def step(publish, heard):
        start = time.monotonic()
        for uri in uris:
            publish(uri)
        elapsed = time.monotonic() - start
        heard()
        return elapsed / len(uris) * 1e6

    return watched(server, step)


def batch_publish(server, batch):
    uris = [*unwanted_uris(batch - 1), SHARED]

    def step(publish, heard):
        start = time.monotonic()
        publish(*uris)
        return (max(time.monotonic(), heard()) - start) * 1000

    return watched(server, step)


def shell_publish(server):
    raw = f"import os, redis; redis.from_url(os.environ['MCP_REDIS_URL']).publish({CHANNEL!r}, {SHARED!r})"
    command = [MCP_CLUSTER, "publish", SERVER, SHARED] if server.name == "ours" else [sys.executable, "-c", raw]

    def step(publish, heard):
        start = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True)
        elapsed = time.monotonic() - start
        expect(done.returncode, 0, f"the exit status after {done.stderr!r:.300}")
        heard()
        return elapsed * 1000

    return watched(server, step)


def audience(port, listeners):
    """Listeners of SHARED in another process. Each step hears one event, and gives the time of its end."""
    os.nice(19)  # the reader shares this core, and its waits should be the server's alone
    with closing(Crowd(port)) as crowd:
        crowd.listen((n, [SHARED]) for n in range(listeners))
        yield None
        while True:
            crowd.wait(listeners)
            yield time.monotonic()
            crowd.due -= listeners
            yield crowd.hear(crowd.listeners, [SHARED])


def reads_in_broadcast(server, listeners):
    """Reads go out on a schedule, answered or not, and each is timed from when it was due."""
    publish, session, numbers = server.publisher(), HttpSession(server.port), count(1)
    method, params, check = doc(server.shape, session)

    def broadcast():
        due = {}
        with closing(Caller(server.port, 64)) as caller:
            server.tree.cpu()
            crowd.ask()
            start = time.monotonic()
            publish(SHARED)
            while not (due and crowd.pipe.poll()):
                moment = start + len(due) / READS_A_SECOND
                while (wait := moment - time.monotonic()) > 0:
                    caller.poll(wait)
                number = next(numbers)
                due[number] = moment
                caller.send(number, session.encode(number, method, params(number)))
                caller.poll(0)
            caller.finish()
        crowd.answer()
        crowd.ask()  # only now check the frames, which takes this core for a while
        crowd.answer()
        for number, result in caller.results():
            check(number, result)
        return [(arrived - due[number]) * 1000 for number, _, _, arrived in caller.replies]

    with closing(requests(server, doc)) as warm_up:
        next(warm_up)
    with closing(Remote(audience, server.port, listeners)) as crowd:
        crowd.ask()
        crowd.answer()
        broadcast()
        while True:
            waits = [wait for waits in server.repeat(broadcast, server.seconds * 4) for wait in waits]
            yield {"cost": statistics.quantiles(waits, n=100, method="inclusive")[-1]}


def share_of_cluster(port, numbers):
    """Listeners in another process. Each step gives how many are stale, and when the last frame came."""
    with closing(Crowd(port)) as crowd:
        crowd.listen((n, [SHARED, item(n)]) for n in numbers)
        yield None
        while True:
            behind = {listener: set(listener.uris) for listener in crowd.listeners}
            deadline = time.monotonic() + PATIENCE
            crowd.due = crowd.received
            with suppress(Failure):  # a frame that never comes, or a stream that ends, is counted below
                crowd.wait(2 * len(behind))
            arrived = time.monotonic()
            while True:
                for listener in list(behind):
                    behind[listener] -= {frame.get("params", {}).get("uri") for frame in listener.take()}
                    if not behind[listener]:
                        del behind[listener]
                if not behind or time.monotonic() > deadline:
                    break
                # Extra frames are allowed here, and may have filled the count early.
                crowd.poll(1)
                arrived = time.monotonic()
            yield len(behind), arrived


def cluster(server, listeners):
    """Each listener has a URI of its own and a shared one. All change at once."""
    publish, parts = server.publisher(), server.shape.workers
    with ExitStack() as stack:
        crowds = [
            stack.enter_context(closing(Remote(share_of_cluster, server.port, range(part, listeners, parts))))
            for part in range(parts)
        ]

        def everywhere(action=lambda: None):
            for crowd in crowds:
                crowd.ask()
            action()
            return [crowd.answer() for crowd in crowds]

        def sample():
            start = time.monotonic()
            stale, arrivals = zip(*everywhere(lambda: publish(SHARED, *map(item, range(listeners)))), strict=True)
            return {"stale": sum(stale), "cost": (max(arrivals) - start) * 1000}

        server.tree.wait_until(lambda: subscribers() >= parts)
        everywhere()
        while True:
            yield sample()


def subscribers():
    with redis.from_url(os.environ["MCP_REDIS_URL"]) as bus:
        return len(bus.client_list(_type="pubsub"))

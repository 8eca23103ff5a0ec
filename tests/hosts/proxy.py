"""nginx in front of workers, with each request going to the next one."""

import shutil
import socket
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import free_port, running
from tests.support.waiting import wait_until

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    log_format upstream $upstream_addr;
    access_log access.log upstream;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream workers { %s }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://workers;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
        }
    }
}
"""


@dataclass
class Proxy:
    url: str
    log: Path

    def ports_used(self):
        return {int(line.rpartition(":")[2]) for line in self.log.read_text().splitlines() if ":" in line}


@contextmanager
def round_robin(workers):
    port = free_port()
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with tempfile.TemporaryDirectory() as folder:
        servers = " ".join(f"server 127.0.0.1:{worker.port};" for worker in workers)
        Path(folder, "nginx.conf").write_text(CONFIGURATION % (servers, port))
        with running([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:

            def listens():
                assert process.poll() is None, "nginx exited"
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            wait_until(listens)
            yield Proxy(f"http://127.0.0.1:{port}/mcp", Path(folder, "access.log"))

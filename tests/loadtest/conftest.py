import json
import sys

import pytest
from click.testing import CliRunner

from mcp_cluster.cli import main


@pytest.fixture
def loadtest(shop, tmp_path, monkeypatch):
    """Run the command in this process against the shop's bus, and give its report, with its `output` and `page`."""
    monkeypatch.chdir(tmp_path)
    interval = sys.getswitchinterval()

    def run(urls, options="", *more, env=None):
        arguments = ["loadtest", "--server", "Shop", "--uri", "orders://{n}", "--listeners", "10", "--duration", "0.5"]
        arguments += [f"--url={url}" for url in urls]
        arguments += ["--json", "report.json", "--html", "report.html", *options.split(), *more]
        result = CliRunner().invoke(main, arguments, env=shop.env | (env or {}))
        report = json.loads((tmp_path / "report.json").read_text())
        assert result.exit_code == report["exit_code"], result.output
        return report | {"output": result.output, "page": (tmp_path / "report.html").read_text()}

    yield run
    sys.setswitchinterval(interval)

"""Run by deploy/check.sh, which installs promtool."""

import subprocess

import yaml

from tests.deploy.files import PANEL_QUERIES


def test_every_panels_query_is_valid_promql(tmp_path):
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "panels.yml"], check=True)

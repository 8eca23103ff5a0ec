"""The deployment files, parsed."""

import json

import yaml

from tests.support.schema import ROOT

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MANIFESTS = {
    (each["kind"], each["metadata"]["name"]): each
    for name in yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
    for each in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
}
RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

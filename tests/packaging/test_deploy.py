"""deploy/. serve.yaml really runs in test_cluster.py, and `make lint-deploy` checks the Dockerfiles."""

import json
import re
from importlib import metadata

import kubernetes_validate
import promql_parser
import yaml
from ray.serve.schema import ServeDeploySchema

from foretell.services.config_file import read_config
from foretell.services.edge.metrics import Metrics
from foretell.services.hop import About
from tests.services.harness import ROOT

DEPLOY = ROOT / "deploy"


def assert_fits(serve, options):
    applications = ServeDeploySchema.model_validate(yaml.safe_load(serve)).applications
    assert (
        [a.name for a in applications]
        == [a.args["name"] for a in applications]
        == [*options.applications, "edge"]
    )


def test_the_serve_configuration_fits_the_settings():
    assert_fits((DEPLOY / "serve.yaml").read_text(), read_config(DEPLOY / "foretell.toml"))


def test_the_ray_service_fits_the_schemas_of_kubernetes_and_serve(tmp_path):
    settings, ray_service, service = yaml.safe_load_all((DEPLOY / "rayservice.yaml").read_text())
    cluster = ray_service["spec"]["rayClusterConfig"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    for resource in (settings, service, *pods):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    (tmp_path / "a.toml").write_text(settings["data"]["foretell.toml"])
    assert_fits(ray_service["spec"]["serveConfigV2"], read_config(tmp_path / "a.toml"))
    assert cluster["rayVersion"] == metadata.version("ray")


def test_kuberay_s_operator_can_reach_the_cluster():
    """What `GetRayDashboardClientFunc` and `FetchHeadServiceURL` of KubeRay 1.7 need, and no schema says."""
    text = (DEPLOY / "rayservice.yaml").read_text()
    spec = [*yaml.safe_load_all(text)][1]["spec"]
    cluster, serve = spec["rayClusterConfig"], yaml.safe_load(spec["serveConfigV2"])
    assert cluster["authOptions"]["mode"] == "token"
    assert f"create secret generic {cluster['authOptions']['secretName']} --from-literal=auth_token=" in text
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    head, *workers = containers = [group["template"]["spec"]["containers"][0] for group in groups]
    assert not [entry for each in containers for entry in each["env"] if entry["name"].startswith("RAY_AUTH")]
    assert {"name": "dashboard", "containerPort": 8265} in head["ports"]
    for worker in workers:  # By default, one is ready only when Serve's proxy answers on the port `serve`.
        assert "readinessProbe" in worker or (
            serve.get("proxy_location", "EveryNode") == "EveryNode"
            and {"name": "serve", "containerPort": serve["http_options"]["port"]} in worker["ports"]
        )


def test_the_dashboard_asks_for_metrics_that_exist():
    metrics = Metrics(["asr"])
    metrics.calls.labels("asr", "OK")
    metrics.record("asr", [("queue", "", 1), ("latency", "final", 1), ("fallbacks", "loop_retry", 1)])
    offered = set(
        re.findall(r"^foretell_\w+", metrics.render({"asr": About("asr", "a")}).decode(), re.MULTILINE)
    )
    for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]:
        (target,) = panel["targets"]
        names = set(re.findall(r"foretell_\w+", str(promql_parser.parse(target["expr"]))))
        assert names and names <= offered

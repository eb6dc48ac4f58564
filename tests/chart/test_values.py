import shutil

import pytest
import yaml

from modelserver_operator.settings import Settings
from tests.support.chart import CHART, helm, of_kind, render
from tests.support.plans import template


def log_formats(objects):
    """Return the log format of each Deployment, by name."""
    formats = {}
    for deployment in of_kind(objects, "Deployment"):
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        variables = {item["name"]: item["value"] for item in container["env"]}
        formats[deployment["metadata"]["name"]] = variables["MODELSERVER_LOG_FORMAT"]
    return formats


def test_chart_passes_lint():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART).stdout


def test_misspelt_value_is_refused():
    result = helm("template", CHART, values={"hub": {"endpont": "http://x"}})
    assert result.returncode != 0
    assert "endpont" in result.stderr


@pytest.mark.parametrize(("values", "expected"), [({}, "text"), ({"logFormat": "json"}, "json")])
def test_log_format_reaches_the_operator_and_the_gateway(values, expected):
    assert log_formats(render(values)) == {"modelserver-operator": expected, "modelserver-gateway": expected}


def test_unknown_log_format_is_refused():
    result = helm("template", CHART, values={"logFormat": "yaml"})
    assert result.returncode != 0
    assert "logFormat" in result.stderr


def test_reused_values_of_a_release_without_the_newer_ones_render_the_same(tmp_path):
    """`helm upgrade --reuse-values` takes the old chart's values.yaml in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((chart / "values.yaml").read_text())
    for name in ("logFormat", "crds", "openshift", "tracing", "istio"):
        del values[name]
    del values["image"]["architectures"]
    for name in ("topologySpreadConstraints", "priorityClassName", "podLabels", "podAnnotations", "env"):
        del values["operator"][name], values["gateway"][name]
    (chart / "values.yaml").write_text(yaml.safe_dump(values))
    assert render(chart=chart) == render()


@pytest.mark.parametrize("component", ["operator", "gateway"])
def test_pods_take_metadata_and_placement_and_keep_to_the_images_architectures(component):
    zone = {"key": "zone", "operator": "Exists"}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    values = {
        "podLabels": {"team": "a", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"note": "b"},
        "priorityClassName": "high",
        "topologySpreadConstraints": [{"topologyKey": "zone"}],
        "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [zone]}] * 2}}},
    }
    objects = render({component: values, "image": {"architectures": ["amd64", "arm64"]}})
    [deployment] = [item for item in of_kind(objects, "Deployment") if item["metadata"]["name"].endswith(component)]
    metadata, pod = (deployment["spec"]["template"][part] for part in ("metadata", "spec"))
    assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("a", "b")
    assert deployment["spec"]["selector"]["matchLabels"].items() <= metadata["labels"].items()
    assert (pod["priorityClassName"], pod["topologySpreadConstraints"]) == ("high", [{"topologyKey": "zone"}])
    terms = pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert [[rule.get("values") for rule in term["matchExpressions"]] for term in terms] == [
        [None, ["linux"], ["amd64", "arm64"]]
    ] * 2


def test_istio_exempts_the_ports_that_are_called_by_address_and_selects_the_models_pods():
    assert of_kind(render(), "PeerAuthentication") == []
    gateway, models = of_kind(render({"istio": {"enabled": True}}), "PeerAuthentication")
    assert (gateway["spec"]["mtls"], gateway["spec"]["portLevelMtls"]) == (
        {"mode": "PERMISSIVE"},
        {"8000": {"mode": "STRICT"}},
    )
    assert (models["metadata"]["namespace"], models["spec"]["portLevelMtls"]) == (
        "default",
        {"8000": {"mode": "PERMISSIVE"}},
    )
    assert models["spec"]["selector"]["matchLabels"].items() <= template()["metadata"]["labels"].items()


def test_tracing_endpoint_reaches_the_gateway_and_the_models():
    gateway, operator = of_kind(render({"tracing": {"endpoint": "http://collector:4318"}}), "Deployment")
    wanted = {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"}
    assert wanted in gateway["spec"]["template"]["spec"]["containers"][0]["env"]
    settings = Settings.model_validate_json(operator["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])
    assert settings.model_defaults.env == [wanted]

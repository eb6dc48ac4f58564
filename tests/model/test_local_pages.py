"""A second model under `run` takes nothing away: readiness, names, logs, metrics and the API's document."""

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import bearer
from tests.support.manifests import manifest
from tests.support.scripted_engine import script
from tests.support.scripted_server import scripted

SECOND = manifest("second", model="org/Other:Q8_0", chatTemplate="chatml")
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with scripted("--cors-origin", ORIGIN, "-o", "json", beside=[SECOND]) as server:
        yield server
        assert "Traceback" not in server.log


def test_models_are_listed_with_the_facts_that_one_has(two, scripted_server):
    def facts(server):
        [entry] = [entry for entry in server.http.get("/v1/models").json()["data"] if entry["id"] == "test"]
        return {name: value for name, value in entry.items() if not name.startswith("created")}

    assert facts(two) == facts(scripted_server)


@pytest.mark.parametrize("name", ["second", "default/second", "second:latest", "org/Other", "hf.co/org/other:q8_0"])
def test_model_is_found_under_the_names_that_clients_use(two, name):
    assert two.chat(script("a"), name).model == "second"


def test_unknown_name_is_answered_with_the_choices_and_logged(two):
    with pytest.raises(openai.NotFoundError, match=r"There is no model third\. Choose one of second, test\."):
        two.chat(model="third")
    two.logged('outcome="model_not_found"')


def test_logs_and_metrics_name_their_model(two):
    request_id = two.chat(script("abc"), "test")._request_id
    two.logged(f'request model="default/test" id="{request_id}"')
    lines = map(json.loads, two.http.get("/logs").json()["logs"])
    about_it = {(line["message"], line["model"]) for line in lines if line.get("id") == request_id}
    assert about_it == {("request", "default/test"), ("usage", "default/test")}

    families = list(text_string_to_metric_families(two.http.get("/metrics").text))
    by_name = {family.name: family for family in families}
    assert len(by_name) == len(families)
    generated = {sample.labels["model"]: sample.value for sample in by_name["modelserver_generated_tokens"].samples}
    assert generated.keys() == {"default/test", "default/second"}
    assert generated["default/test"] >= 3
    assert by_name["modelserver_gateway_requests"].samples


def test_document_is_that_of_a_single_model(two, scripted_server):
    assert two.http.get("/openapi.json").json()["paths"] == scripted_server.http.get("/openapi.json").json()["paths"]
    docs = two.http.get("/docs")
    assert "/openapi.json" in docs.text
    assert "sandbox" not in docs.headers["content-security-policy"]


def test_ready_line_and_origin_flag(two):
    assert json.loads(two.logged(r'\{"url".*')[0]) == {"url": two.url, "models": ["test", "second"], "failed": {}}
    assert two.http.get("/v1/models", headers={"origin": ORIGIN}).headers["access-control-allow-origin"] == ORIGIN
    assert two.http.get("/v1/models", headers={"origin": "http://localhost:3001"}).status_code == 403


@pytest.mark.slow
def test_probes_wait_for_the_models_and_details_need_a_key(tmp_path):
    gate, keys = tmp_path / "gate", tmp_path / "keys"
    keys.write_text("secret\n")
    with scripted("--api-keys", keys, beside=[SECOND], env={"GATE": str(gate)}, ready=False) as server:
        statuses = {path: server.http.get(path).status_code for path in ("/livez", "/readyz", "/health", "/logs")}
        assert statuses == {"/livez": 200, "/readyz": 503, "/health": 503, "/logs": 401}
        gate.touch()
        server.logged("Serving ")
        assert server.health() == {"status": "ok"}
        assert server.http.get("/health", headers=bearer("secret")).json()["models"]["test"]["context_length"] == 4096
        assert server.http.get("/logs", headers=bearer("secret")).json()["logs"]

import pytest
from aiohttp import web

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import MAX_BODY_BYTES
from modelserver_core.protocol.response_ids import new_response_id
from modelserver_core.protocol.routes import PUBLIC_ROUTES, WEBSOCKET, Exposure, Route
from tests.support.gateway import CHAT, chat_body, model_facts


async def test_body_is_forwarded_byte_for_byte(harness):
    body = b'\xef\xbb\xbf{"z": 1.50,  "model":"default/open", "a": "\\u00e9"}'
    http = await harness.start_gateway()
    response = await http.post(CHAT, content=body)
    assert response.status_code == 200
    assert harness.received[0].body == body


@pytest.mark.parametrize("prefix", ["", "/models/default/open"])
async def test_every_public_route_of_a_pod_is_served(harness, prefix):
    http = await harness.start_gateway()
    for route in PUBLIC_ROUTES:
        is_stored_response = route in (Route.GET_RESPONSE, Route.DELETE_RESPONSE)
        path = prefix + route.path.format(
            id=new_response_id("0" * 24, "default/open") if is_stored_response else "open"
        )
        if route.method == WEBSOCKET:
            response = await http.get(path)
            assert response.status_code == 426, route
        elif route in (Route.TRANSCRIPTIONS, Route.TRANSLATIONS):
            response = await http.post(path, data={"model": "open"}, files={"file": b"RIFF"})
            assert response.status_code == 200, route
        else:
            response = await http.request(route.method, path, json=chat_body())
            assert response.status_code == 200, route
    description = await http.get("/")
    assert sorted(description.json()["routes"]) == sorted(str(route) for route in PUBLIC_ROUTES)


async def test_no_other_route_of_a_pod_is_served(harness):
    http = await harness.start_gateway()
    for route in Route:
        if route.exposure is not Exposure.PUBLIC:
            response = await http.request(route.method, f"/models/default/open{route.path}", json=chat_body())
            assert response.status_code == 404, route
    assert harness.received == []


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("GET", "/logs", {}, 404),
        ("GET", "/models/default/open/logs", {}, 404),
        ("GET", "/models/default/open/health", {}, 404),
        ("GET", "/models/default/open/internal/load", {}, 404),
        ("GET", CHAT, {}, 405),
        ("POST", "/models/default/open/v1/../logs", {"json": chat_body()}, 404),
        ("POST", "/models/other/hidden/v1/tokenize", {"json": {}}, 404),
        ("POST", CHAT, {"json": chat_body("other/hidden")}, 404),
        ("POST", CHAT, {"json": chat_body(), "headers": {internal.RESUME_HEADER: "2"}}, 403),
        ("POST", CHAT, {"json": chat_body(), "headers": {"origin": "https://elsewhere.example"}}, 403),
        ("POST", CHAT, {"json": chat_body("guarded")}, 401),
        ("POST", CHAT, {"json": {"model": 7}}, 400),
        ("POST", CHAT, {"json": {}}, 400),
        ("POST", CHAT, {"content": b'{"model": "open", "input": ' + b"[" * 10**6}, 400),
        ("POST", CHAT, {"content": bytes(MAX_BODY_BYTES + 1)}, 413),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_rejected_request_reaches_no_replica(harness, method, path, options, status):
    harness.add_ready_model(model_facts("hidden", namespace="other"))
    http = await harness.start_gateway()
    response = await http.request(method, path, **options)
    assert response.status_code == status
    assert list(response.json()) == ["error"]
    assert harness.received == []


@pytest.mark.parametrize("path", ["/v2/rerank", "/rerank", "/v1/reranking"])
async def test_rerank_is_found_at_other_servers_paths(harness, path):
    async def tell_path(request):
        return web.json_response(request.path)

    harness.script = [tell_path]
    http = await harness.start_gateway()
    assert (await http.post(path, json={"model": "open"})).json() == "/v1/rerank"


async def test_repository_that_two_models_share_finds_neither_unless_the_quantization_tells(harness):
    for quantization in ("Q4_0", "Q8_0"):
        harness.add_ready_model(model_facts(quantization.lower(), model=f"org/repo:{quantization}"))
    harness.add_ready_model(model_facts("hidden", namespace="other", model="org/secret"))
    await harness.start_gateway()
    assert harness.catalog.find("org/repo") is None
    assert harness.catalog.find("org/secret") is None
    assert harness.catalog.find("default/org/repo:q8_0").facts.name == "q8_0"


async def test_default_tag_may_be_left_out_and_is_listed_once(harness):
    harness.add_ready_model(model_facts("llama", aliases=["llama3.2:latest", "llama:latest"]))
    http = await harness.start_gateway()
    assert (await http.post("/api/chat", json=chat_body("llama3.2"))).status_code == 200
    names = [entry["name"] for entry in (await http.get("/api/tags")).json()["models"]]
    assert names.count("default/llama:latest") == 1

"""The chart's Ingress and HTTPRoute, served by Traefik with TLS."""

import contextlib
import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import websockets.sync.client

from tests.cluster.kubectl import SYSTEM
from tests.cluster.sandbox.lifecycle import HOST
from tests.support.certificates import self_signed
from tests.support.chart import of_kind, render
from tests.support.machine import eventually, tool
from tests.support.stores import free_ports, running
from tests.support.traffic import COUNTING, counted

pytestmark = pytest.mark.xdist_group("offered namespace")
HOSTS = INGRESS_HOST, ROUTE_HOST = "ingress.example.com", "route.example.com"
GATEWAY_API = "gateway.networking.k8s.io"
# The scripted engine takes 65 s or more for these, which outlasts the minute of many a proxy's timeouts.
LONG_ANSWER_TOKENS = 3250


@pytest.fixture
def namespace(offered_namespace):
    return offered_namespace


def install_gateway_api(cluster, port):
    """Returns the names of its CRDs."""
    crds = [cluster.define(GATEWAY_API, "GatewayClass", scope="Cluster")]
    for kind in ("Gateway", "HTTPRoute", "GRPCRoute", "TLSRoute", "BackendTLSPolicy", "ReferenceGrant"):
        crds.append(cluster.define(GATEWAY_API, kind, ("v1", "v1beta1")))
    common = {"apiVersion": f"{GATEWAY_API}/v1", "metadata": {"name": "traefik"}}
    cluster.apply(common | {"kind": "GatewayClass", "spec": {"controllerName": "traefik.io/gateway-controller"}})
    tls = {"mode": "Terminate", "certificateRefs": [{"group": "", "kind": "Secret", "name": "tls"}]}
    listener = {"name": "https", "port": port, "protocol": "HTTPS", "hostname": ROUTE_HOST, "tls": tls}
    listener["allowedRoutes"] = {"namespaces": {"from": "Same"}}
    cluster.apply(
        common | {"kind": "Gateway", "spec": {"gatewayClassName": "traefik", "listeners": [listener]}}, *SYSTEM
    )
    return crds


class FrontDoor:
    """Calls Traefik under a host's name, and verifies its certificate."""

    def __init__(self, port, certificate):
        self.port = port
        self.tls = ssl.create_default_context(cafile=certificate)

    @contextlib.contextmanager
    def request(self, host, method, path, **options):
        headers = {"host": host}
        with (
            httpx2.Client(base_url=f"https://{HOST}:{self.port}", verify=self.tls, timeout=200) as client,
            client.stream(method, path, headers=headers, extensions={"sni_hostname": host}, **options) as response,
        ):
            yield response

    def is_open(self, host):
        with contextlib.suppress(httpx2.TransportError), self.request(host, "GET", "/v1/models") as response:
            return response.status_code == 200
        return False

    def count(self, host, tokens):
        """Returns the text of a stream, and in how many pieces it came over the wire."""
        body = {"model": "test", "max_tokens": tokens, "stream": True, **COUNTING}
        with self.request(host, "POST", "/v1/completions", json=body) as response:
            pieces = list(response.iter_text())
        lines = [line for line in "".join(pieces).splitlines() if line.startswith("data: {")]
        return "".join(json.loads(line.removeprefix("data: "))["choices"][0]["text"] for line in lines), len(pieces)

    def count_over_websocket(self, host, tokens):
        connection = socket.create_connection((HOST, self.port))
        with websockets.sync.client.connect(f"wss://{host}/ws/generate", sock=connection, ssl=self.tls) as websocket:
            websocket.send(json.dumps({"model": "test", "max_tokens": tokens, **COUNTING}))
            return "".join(
                message["content"] for message in iter(lambda: json.loads(websocket.recv()), {"status": "done"})
            )


@pytest.fixture
def front_door(cluster, sandbox, tmp_path):
    certificate, key = self_signed(tmp_path, *(f"DNS:{host}" for host in HOSTS))
    [port] = cluster.inside(free_ports, HOST, 1)
    ingress = {"enabled": True, "host": INGRESS_HOST, "tls": [{"secretName": "tls", "hosts": [INGRESS_HOST]}]}
    route = {"enabled": True, "parentRefs": [{"name": "traefik"}], "hostnames": [ROUTE_HOST]}
    objects = render({"gateway": {"ingress": ingress, "httpRoute": route}})
    arguments = [f"--entrypoints.https.address={HOST}:{port}", "--entrypoints.https.http.tls=true"]
    arguments += ["--providers.kubernetesingress", "--providers.kubernetesgateway", "--global.checknewversion=false"]
    with contextlib.ExitStack() as cleanup:
        cluster.kubectl("create", "secret", "tls", "tls", "--cert", certificate, "--key", key, *SYSTEM)
        cleanup.callback(cluster.kubectl, "delete", "secret/tls", "ingress/modelserver-gateway", *SYSTEM)
        cleanup.callback(cluster.kubectl, "delete", "crd", *install_gateway_api(cluster, port))
        for item in (*of_kind(objects, "Ingress"), *of_kind(objects, "HTTPRoute")):
            cluster.apply(item)
        traefik = running(tool("traefik"), arguments, tmp_path, env={"KUBECONFIG": str(cluster.kubeconfig)})
        cluster.inside(cleanup.enter_context, traefik)
        door = FrontDoor(port, certificate)
        for host in HOSTS:
            eventually(lambda host=host: cluster.inside(door.is_open, host), 60, 0.5)
        yield door


def test_long_answer_websocket_and_wake_up_pass_through_both_doors(cluster, namespace, deploy, front_door):
    deploy(wait=False, contextLength=8192, autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 3})
    for host in HOSTS:
        cluster.condition("test", "Ready", "ScaledToZero", *namespace)
        assert cluster.inside(front_door.count, host, 12)[0] == counted(12)

    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(cluster.inside, front_door.count, host, LONG_ANSWER_TOKENS) for host in HOSTS]
        sockets = [
            pool.submit(cluster.inside, front_door.count_over_websocket, host, LONG_ANSWER_TOKENS) for host in HOSTS
        ]
    for text, pieces in (stream.result() for stream in streams):
        assert text == counted(LONG_ANSWER_TOKENS)
        assert pieces > 100, "the proxy has buffered the stream"
    assert [finished.result() for finished in sockets] == [counted(LONG_ANSWER_TOKENS)] * 2

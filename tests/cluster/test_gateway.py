"""Failover, waking and scaling, through the official SDKs."""

import time

import anthropic
import httpx2
import ollama
import openai
import pytest

from tests.cluster.kubectl import SYSTEM
from tests.cluster.sandbox.lifecycle import HOST
from tests.support.machine import eventually
from tests.support.network_policy import allows, stand_in_pod
from tests.support.otlp import Receiver
from tests.support.scripted_engine import COUNT_TO_TEN
from tests.support.server import user
from tests.support.traffic import Traffic, client, count, counted, reachable, text_of

pytestmark = pytest.mark.xdist_group("offered namespace")
GATEWAYS = ("-l", "app.kubernetes.io/name=modelserver-gateway", *SYSTEM)
SLEEPY = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 8}


@pytest.fixture
def namespace(offered_namespace):
    return offered_namespace


@pytest.fixture
def gateway(cluster, sandbox):
    return cluster.inside(reachable, cluster.address("modelserver-gateway", *SYSTEM))


@pytest.mark.exclusive
def test_answers_outlive_a_silent_node_killed_pods_and_the_gateways_own_rollout(cluster, namespace, deploy, gateway):
    deploy(replicas=2)
    # The clients keep to a gateway that will not go with the node, and whose log then shows that it had to act.
    models = {pod["spec"]["nodeName"] for pod in cluster.pods("test", *namespace)}
    survivor = cluster.get("pods", *GATEWAYS)["items"][0]
    [lost_node] = models - {survivor["spec"]["nodeName"]}
    with cluster.inside(Traffic, f"http://{survivor['status']['podIP']}:8000", 8, "test", 120) as traffic:
        log = ("logs", survivor["metadata"]["name"], *SYSTEM)
        before = cluster.kubectl(*log).count("lost its replica")
        with cluster.without_node(lost_node):
            eventually(lambda: cluster.kubectl(*log).count("lost its replica") > before, 60, 1)
            traffic.flows()
    assert traffic.lost == []

    with cluster.inside(Traffic, gateway, 8, "test", 120) as traffic:
        for _ in range(2):
            cluster.kill(cluster.pods("test", *namespace)[0])
            traffic.flows()
            cluster.condition("test", "Progressing", "UpToDate", *namespace)
        old = [pod["metadata"]["name"] for pod in cluster.get("pods", *GATEWAYS)["items"]]
        cluster.kubectl("rollout", "restart", "deployment/modelserver-gateway", *SYSTEM)
        cluster.kubectl("wait", "--for=delete", "pod", *old, "--timeout=3m", *SYSTEM)
    assert traffic.lost == []


def test_stream_waits_for_the_only_replicas_successor_unless_that_is_another_revision(
    cluster, namespace, deploy, gateway
):
    deploy(rollout={"drainSeconds": 0}, contextLength=8192)
    claude = anthropic.Anthropic(base_url=gateway, api_key="none", max_retries=0)
    ask = {"messages": [*user("Count."), {"role": "assistant", "content": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"}]}

    def interrupted():
        with claude.messages.stream(
            model="default/test", max_tokens=200, extra_body={"temperature": 0}, **ask
        ) as stream:
            next(stream.text_stream)
            cluster.kill(*cluster.pods("test", *namespace))
            return stream.get_final_message()

    whole = cluster.inside(
        lambda: claude.messages.create(model="test", max_tokens=200, extra_body={"temperature": 0}, **ask)
    )
    resumed = cluster.inside(interrupted)
    assert (resumed.content[0].text, resumed.usage.output_tokens) == (whole.content[0].text, whole.usage.output_tokens)
    assert "lost its replica" in cluster.kubectl("logs", "--tail=-1", *GATEWAYS)

    stream = cluster.inside(lambda: count(client(gateway), "test", 8000, extra_body={"ignore_eos": True}))
    cluster.patch("test", *namespace, servedName="next")
    with pytest.raises(openai.APIError, match="another revision"):
        list(stream)


def test_sleeping_model_wakes_for_the_gateway_and_for_its_own_service(cluster, namespace, deploy, gateway):
    def asleep(name):
        cluster.condition(name, "Ready", "ScaledToZero", *namespace)
        eventually(lambda: name not in cluster.kubectl("get", "pods", *namespace), 60, 1)

    def ask(url, name, **options):
        return cluster.inside(lambda: text_of(count(client(url, **options), name, 12)))

    cluster.create("Secret", "model-keys", *namespace, stringData={"a": "models-own"})
    deploy("guarded", wait=False, autoscaling=SLEEPY, auth={"secretRef": {"name": "model-keys"}})
    deploy("dozing", wait=False, autoscaling=SLEEPY)
    asleep("dozing")
    assert [item["reason"] for item in cluster.get("modelserver/dozing", *namespace)["status"]["warnings"]] == [
        "NoLastingCache"
    ]
    assert "default/dozing" in [model.id for model in cluster.inside(lambda: client(gateway).models.list())]
    assert ask(gateway, "dozing") == counted(12)

    def ask_as_ollama(url):
        options = {"temperature": 0, "num_predict": 12}
        parts = ollama.Client(url).generate("dozing:latest", COUNT_TO_TEN, raw=True, options=options, stream=True)
        return "".join(part.response for part in parts)

    assert cluster.inside(ask_as_ollama, gateway) == counted(12)

    asleep("guarded")
    url = cluster.address("guarded", *namespace)
    assert cluster.inside(lambda: httpx2.post(f"{url}/v1/completions", json={"prompt": "a"})).status_code == 401
    assert not cluster.pods("guarded", *namespace)
    with pytest.raises(openai.AuthenticationError):
        ask(url, "any", api_key="wrong")

    asleep("dozing")
    assert ask(cluster.address("dozing", *namespace), "any") == counted(12)
    eventually(lambda: "dozing.wake" not in cluster.kubectl("get", "endpointslices", *namespace))
    asleep("guarded")
    assert ask(url, "any", api_key="models-own") == counted(12)


def test_load_adds_a_pod_the_idlest_goes_and_an_hpa_is_left_its_way(cluster, namespace, deploy, gateway):
    deploy(autoscaling={"maxReplicas": 2, "targetConcurrency": 2, "idleSeconds": 10}, replicas=5)
    [first] = cluster.pod_names("test", *namespace)
    with cluster.inside(Traffic, cluster.inside(reachable, cluster.address("test", *namespace)), 4) as traffic:
        cluster.kubectl(
            "wait", "modelserver/test", "--for=jsonpath={.status.readyReplicas}=2", "--timeout=2m", *namespace
        )
        [second] = [pod for pod in cluster.pods("test", *namespace) if pod["metadata"]["name"] != first]
    # By itself, Kubernetes would remove the younger pod.
    with cluster.inside(Traffic, f"http://{second['status']['podIP']}:8000", 2, "test", 300) as direct:
        eventually(lambda: len(cluster.pods("test", *namespace)) == 1, 120, 1)
        assert cluster.pod_names("test", *namespace) == {second["metadata"]["name"]}
    assert traffic.lost == direct.lost == []

    target = {"apiVersion": "modelserver.dev/v1alpha1", "kind": "ModelServer", "name": "test"}
    body = {"scaleTargetRef": target, "minReplicas": 3, "maxReplicas": 3}
    cluster.apply(
        {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "test"}, "spec": body},
        *namespace,
    )
    cluster.kubectl("wait", "deployment/test", "--for=jsonpath={.spec.replicas}=3", "--timeout=2m", *namespace)
    eventually(lambda: "ExternalAutoscaler" in dict(cluster.events("test", *namespace)))


@pytest.mark.exclusive
def test_chart_gives_keys_an_ingress_and_network_policies_or_no_gateway_at_all(cluster, namespace, deploy, gateway):
    cluster.create("Secret", "keys", *SYSTEM, stringData={"team": "key: sk-1\ntokensPerMinute: 40"})
    values = "gateway.keysSecret=keys,gateway.ingress.enabled=true,gateway.ingress.host=models.example.com"
    deploy(wait=False)
    try:
        cluster.helm(
            "upgrade", "--set", f"{values},networkPolicy.enabled=true,networkPolicy.modelNamespaces={{default}}"
        )
        [ingress] = cluster.get("ingresses", *SYSTEM)["items"]
        assert ingress["spec"]["rules"][0]["host"] == "models.example.com"
        cluster.condition("test", "Ready", "Serving", *namespace)
        eventually(lambda: len(cluster.get("pods", *GATEWAYS)["items"]) == 2, 60, 1)
        gateway_pod, [model_pod] = cluster.get("pods", *GATEWAYS)["items"][0], cluster.pods("test", *namespace)
        policies = cluster.get("networkpolicies", "--all-namespaces")["items"]
        assert allows(policies, gateway_pod, model_pod, 8000)
        assert not allows(policies, stand_in_pod("elsewhere", {}), model_pod, 8000)
        assert not allows(policies, model_pod, gateway_pod, 8081)

        url = f"http://{gateway_pod['status']['podIP']}:8000"
        with pytest.raises(openai.AuthenticationError):
            cluster.inside(count, client(url), "test", 40)
        assert text_of(cluster.inside(count, client(url, api_key="sk-1"), "test", 40)) == counted(40)
        with pytest.raises(openai.RateLimitError):
            cluster.inside(count, client(url, api_key="sk-1"), "test", 40)

        cluster.helm("upgrade", "--set", "gateway.enabled=false")
        cluster.patch("test", *namespace, autoscaling=SLEEPY | {"idleSeconds": 1})
        eventually(lambda: "NoGateway" in dict(cluster.events("test", *namespace)), 60, 1)
        time.sleep(5)
        assert text_of(cluster.inside(count, client(cluster.address("test", *namespace)), "any", 12)) == counted(12)
    finally:
        cluster.helm("upgrade")


@pytest.mark.exclusive
def test_wake_up_is_in_the_trace_and_one_id_is_in_both_logs(cluster, namespace, deploy, gateway):
    trace_id = "ab" * 16
    with cluster.inside(Receiver, HOST) as receiver:
        cluster.helm("upgrade", "--set", f"tracing.endpoint={receiver.http_url}")
        try:
            deploy(wait=False, autoscaling=SLEEPY)
            cluster.condition("test", "Ready", "ScaledToZero", *namespace)
            eventually(lambda: len(cluster.get("pods", *GATEWAYS)["items"]) == 2, 60, 1)
            sdk = client(gateway, default_headers={"traceparent": f"00-{trace_id}-{'cd' * 8}-01"})
            request_id = cluster.inside(
                lambda: sdk.completions.create(model="test", prompt="a", max_tokens=2)
            )._request_id
            assert request_id in cluster.kubectl("logs", "deployment/test", *namespace)
            assert request_id in cluster.kubectl("logs", "--tail=-1", *GATEWAYS)
            spans = receiver.trace(trace_id, "POST /v1/completions", "decode")
        finally:
            cluster.helm("upgrade")
    names = ["POST /v1/completions", "wake up", "attempt", "text_completion test", "queue", "prefill", "decode"]
    assert list(dict.fromkeys(span.name for span in spans)) == names

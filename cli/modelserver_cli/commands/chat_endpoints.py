"""Finds the model that `modelserver chat` talks to: at an address, under a local `run`, or on a cluster."""

import contextlib
import http.client
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from modelserver_cli.explanation import explain
from modelserver_cli.kubectl import Kubectl
from modelserver_cli.running import running_servers
from modelserver_core import names
from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_core.spec.status import ModelServerError

_SERVICE_PORT = 80
_LOADING_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Endpoint:
    """A model, and the way to it."""

    label: str
    """What messages call it."""
    open_url: Callable[[], AbstractContextManager[str]]
    """Gives the server's address, without /v1, for the length of one request."""
    model: str | None
    api_key: str | None

    @property
    def name(self) -> str:
        return f"{self.model} at {self.label}" if self.model else self.label

    @contextlib.contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Send a POST, or a GET if there is no body. Raises ModelServerError if the server cannot be reached."""
        headers = {"authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}
        headers["content-type"] = "application/json"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        with self.open_url() as url, contextlib.ExitStack() as stack:
            try:
                address = urlsplit(url)
                connect = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
                connection = stack.enter_context(contextlib.closing(connect(address.netloc)))
                connection.request(method, address.path + path, content, headers)
                response = connection.getresponse()
            except OSError as error:
                raise ModelServerError("Unreachable", f"{self.label} cannot be reached: {error}.") from None
            except (http.client.HTTPException, ValueError):  # Their messages may quote the key.
                message = f"{self.label} does not speak HTTP, or the address or the key is malformed."
                raise ModelServerError("Unreachable", message) from None
            if response.status == 401:
                raise ModelServerError("AccessDenied", f"{self.label} needs a valid key: set MODELSERVER_API_KEY.")
            yield response


class _Route(NamedTuple):
    """The arguments of the `kubectl port-forward` that reaches a model."""

    kubectl: Kubectl
    target: str
    port: int


def find_endpoint(target: str | None, model: str | None, kubectl: Kubectl, api_key: str | None) -> Endpoint:
    """Return the endpoint for a command line. A local `run` goes first, unless an option names a cluster."""
    if target and "://" in target:
        return _with_model(_at_address(target, api_key), model)
    local_servers = running_servers() if kubectl == Kubectl() else []
    if target:
        spellings = {target, target.removesuffix(DEFAULT_TAG), target + DEFAULT_TAG}
        local_servers = [server for server in local_servers if spellings & set(server.names)]
    if len(local_servers) > 1:
        urls = ", ".join(server.url for server in local_servers)
        raise ModelServerError("AmbiguousModel", f"Several local servers fit: give one of the addresses {urls}.")
    if local_servers:
        endpoint = _at_address(local_servers[0].url, api_key)
        _wait_until_loaded(endpoint)
        return _with_model(endpoint, model) if model or not target else replace(endpoint, model=target)
    if target is None:
        raise ModelServerError("NotFound", "No `modelserver run` is running here: give a model's name, or an address.")
    return _on_cluster(kubectl, target, model, api_key)


def _at_address(address: str, api_key: str | None) -> Endpoint:
    url = address.strip().rstrip("/").removesuffix("/v1").removesuffix("/ui")
    if not url.startswith(("http://", "https://")) or "@" in url:
        message = "An address must start with http:// or https://, and hold no password: pass a key with --api-key."
        raise ModelServerError("InvalidSettings", message)
    return Endpoint(url, lambda: contextlib.nullcontext(url), None, api_key)


def _wait_until_loaded(endpoint: Endpoint) -> None:
    has_said_so = False
    while True:
        with endpoint.request("/readyz") as response:
            if json.load(response)["status"] != "loading":
                return
        if not has_said_so:
            print(f"Waiting for {endpoint.label} to load.", file=sys.stderr)
            has_said_so = True
        time.sleep(_LOADING_POLL_SECONDS)


def _with_model(endpoint: Endpoint, wanted: str | None) -> Endpoint:
    """Choose among the server's models. A name is checked, since a pod would answer any other as its own."""
    with endpoint.request("/v1/models") as response:
        try:
            models = json.load(response)["data"]
            names = [entry["id"] for entry in models if entry.get("task", "generate") == "generate"]
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"{endpoint.label}/v1/models answered with status {response.status}, and no list of models."
            raise ModelServerError("Unreachable", message) from None
    if wanted:
        names_that_fit = [name for name in names if wanted in (name, name.partition("/")[2], name + DEFAULT_TAG)]
    else:
        names_that_fit = names
    if not names_that_fit:
        message = f"{endpoint.label} has no {wanted or 'model'} to chat with. It has: {', '.join(names) or 'none'}."
        raise ModelServerError("NotFound", message)
    return replace(endpoint, model=wanted if wanted in names else names_that_fit[0])


def _on_cluster(kubectl: Kubectl, name: str, adapter: str | None, api_key: str | None) -> Endpoint:
    @contextlib.contextmanager
    def port_forward() -> Iterator[str]:
        route = _find_route(kubectl, name)
        with route.kubectl.port_forward(route.target, route.port) as local_port:
            yield f"http://127.0.0.1:{local_port}"

    _find_route(kubectl, name)  # Fails before the first prompt if the model is not ready.
    if adapter:
        _check_adapter(kubectl.get_model_server(name), adapter)
    return Endpoint(name, port_forward, adapter, api_key)


def _check_adapter(resource: dict[str, Any], adapter: str) -> None:
    """Raise ModelServerError unless the model serves the adapter. A pod would answer any other name as the model."""
    states = {entry["name"]: entry for entry in resource.get("status", {}).get("adapters", ())}
    if adapter not in states:
        raise ModelServerError(
            "NotFound", f"The model has no adapter {adapter}. It has: {', '.join(states) or 'none'}."
        )
    if states[adapter]["state"] == "Loading":
        raise ModelServerError("NotReady", f"The adapter {adapter} is still loading.")


def _find_route(kubectl: Kubectl, name: str) -> _Route:
    """Return the port-forward that reaches the model. Raises ModelServerError if it is neither ready nor asleep."""
    resource = kubectl.get_model_server(name)
    status = resource.get("status", {})
    if status.get("readyReplicas"):
        return _Route(kubectl, f"service/{status['serviceName']}", _SERVICE_PORT)

    # A port-forward needs a pod, and a sleeping model has none. Use its wake port on the gateway, as its Service does.
    if wake_port := status.get("autoscaling", {}).get("wakePort"):
        selector = f"--selector=app.kubernetes.io/name={names.GATEWAY}"
        gateways = kubectl.get("services", "--all-namespaces", selector)["items"]
        if gateways:
            gateway_namespace = gateways[0]["metadata"]["namespace"]
            return _Route(replace(kubectl, namespace=gateway_namespace), f"deployment/{names.GATEWAY}", wake_port)
    raise ModelServerError("NotReady", explain(resource).text())

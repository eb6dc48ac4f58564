"""The routes that a pod has and a cluster's gateway lacks. Under `run` they tell of all models together."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from modelserver_cli.local.deployment import Deployment
from modelserver_cli.local.node import Node
from modelserver_cli.local.supervisor import Supervisor
from modelserver_core.process.logs import KEPT_LINES, RecentLogs
from modelserver_core.protocol.access import offered_keys
from modelserver_core.protocol.errors import RequestError, missing_key
from modelserver_core.protocol.routes import Route
from modelserver_gateway.http.responses import json_response
from modelserver_gateway.proxy.messages import forwarded_headers
from modelserver_gateway.proxy.session import CONNECTION_ERRORS
from modelserver_gateway.routing.catalog import Model

_REPLICA_TIMEOUT = aiohttp.ClientTimeout(total=3)
_OPENAPI_PATH = "/openapi.json"


class Pages:
    def __init__(self, node: Node, supervisor: Supervisor, recent_logs: RecentLogs) -> None:
        self._gateway = node.gateway
        self._supervisor = supervisor
        self._recent_logs = recent_logs
        self._needs_key = node.gateway.admission.local_keys is not None

    def by_path(self) -> dict[str, Callable[[web.BaseRequest], Awaitable[web.Response]]]:
        return {
            Route.READYZ.path: self._readyz,
            Route.HEALTH.path: self._health,
            Route.METRICS.path: self._metrics,
            Route.LOGS.path: self._logs,
            _OPENAPI_PATH: self._openapi,
            "/docs": self._docs,
            "/redoc": self._docs,
        }

    async def _readyz(self, _: web.BaseRequest) -> web.Response:
        return self._with_status({})

    async def _health(self, request: web.BaseRequest) -> web.Response:
        if not self._has_key(request):
            return self._with_status({})
        deployments = list(self._supervisor.deployments.values())
        names = [self._gateway.catalog.short_name(deployment.id) for deployment in deployments]
        details = await asyncio.gather(*(self._health_of(deployment, request) for deployment in deployments))
        # A single model's details stay where they are without a gateway.
        own_fields = details[0] if len(details) == 1 else {}
        return self._with_status(own_fields | {"models": dict(zip(names, details, strict=True))})

    def _with_status(self, body: dict[str, Any]) -> web.Response:
        """Answer 200 once every model answers, sleeps or has failed, unless they have all failed."""
        states = {deployment.state for deployment in self._supervisor.deployments.values()}
        status = "ok"
        if states == {"failed"}:
            status = "failed"
        elif unready := states & {"loading", "restarting"}:
            status = min(unready)
        return json_response(body | {"status": status}, 200 if status == "ok" else 503)

    async def _health_of(self, deployment: Deployment, request: web.BaseRequest) -> dict[str, Any]:
        replies = await self._ask_replicas(deployment.model, Route.HEALTH.path, request)
        details: dict[str, Any] = json.loads(replies[0]) if replies else {}
        details |= {"status": deployment.state, "replicas": len(deployment.model.replicas)}
        if problem := deployment.model.problem or deployment.edit_problem:
            details["last_error"] = problem
        return details

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        families = list(self._gateway.metrics.registry.collect())
        for model in list(self._gateway.catalog.models.values()):
            replies = await self._ask_replicas(model, Route.METRICS.path, request)
            for number, reply in enumerate(replies):
                labels = {"model": model.facts.id} | ({"replica": str(number)} if len(replies) > 1 else {})
                families += _with_labels(text_string_to_metric_families(reply), labels)
        return web.Response(body=generate_latest(_Merged(families)), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _logs(self, request: web.BaseRequest) -> web.Response:
        if not self._has_key(request):
            raise missing_key()
        count = request.query.get("lines", "100")
        if not count.isdecimal() or len(count) > 9:
            raise RequestError("lines: must be a whole number, 0 or more.", param="lines")
        lines = self._recent_logs.lines_for()
        if self._needs_key:  # The gateway cannot tell whose requests its own lines are about.
            lines = [line for line in lines if json.loads(line)["message"] != "usage"]
        for model in list(self._gateway.catalog.models.values()):
            for reply in await self._ask_replicas(model, f"{Route.LOGS.path}?lines={KEPT_LINES}", request):
                lines += json.loads(reply).get("logs", ())
        lines.sort(key=lambda line: json.loads(line)["time"])
        latest = lines[max(0, len(lines) - int(count)) :]
        return json_response({"logs": latest, "total_lines": len(lines), "returned_lines": len(latest)})

    async def _openapi(self, _: web.BaseRequest) -> web.Response:
        def document() -> object:
            from modelserver_serving.api import openapi  # Late, since it loads the whole API.

            return openapi.document(self._needs_key)

        return json_response(await asyncio.to_thread(document))

    async def _docs(self, request: web.BaseRequest) -> web.Response:
        from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html

        make_page = get_swagger_ui_html if request.path == "/docs" else get_redoc_html
        page = make_page(openapi_url=_OPENAPI_PATH, title="ModelServer")
        # The gateway's usual policy would keep the page's scripts from running.
        headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": "frame-ancestors 'none'"}
        return web.Response(body=bytes(page.body), headers=headers)

    def _has_key(self, request: web.BaseRequest) -> bool:
        return not self._needs_key or self._gateway.admission.has_local_key(request.headers)

    async def _ask_replicas(self, model: Model, path: str, request: web.BaseRequest) -> list[str]:
        """Return the replies of the replicas that give one. This wakes nothing, and keeps nothing awake."""
        headers = forwarded_headers({}, offered_keys(request.headers))
        replies = []
        for replica in list(model.replicas.values()):
            with contextlib.suppress(*CONNECTION_ERRORS):
                url = replica.url + path
                async with self._gateway.session.get(url, headers=headers, timeout=_REPLICA_TIMEOUT) as response:
                    replies.append(await response.text())
        return replies


def _with_labels(families: Iterable[Metric], labels: dict[str, str]) -> Iterator[Metric]:
    for family in families:
        family.samples = [sample._replace(labels=labels | sample.labels) for sample in family.samples]
        yield family


@dataclass
class _Merged(Collector):
    """Joins the metrics that have one name, since the format lets each name appear only once."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        by_name: dict[str, Metric] = {}
        for family in self.families:
            if family.name in by_name:
                by_name[family.name].samples += family.samples
            else:
                by_name[family.name] = family
        return by_name.values()

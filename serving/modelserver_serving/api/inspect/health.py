"""/, /health, /livez, /readyz and /logs"""

from typing import Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from modelserver_core import __version__
from modelserver_serving.api.exchange import Exchange
from modelserver_serving.api.wire import Wire
from modelserver_serving.chat.model import ServedModel

State = Literal["ok", "loading", "restarting", "failed"]


class Slots(TypedDict):
    total: int
    busy: int


class Probe(TypedDict):
    status: State


class Health(Probe):
    model: NotRequired[str]
    backend: NotRequired[str]
    device: NotRequired[str]
    threads: NotRequired[int]
    context_length: NotRequired[int]
    cache_tokens: NotRequired[int]
    slots: NotRequired[Slots]
    queue: NotRequired[int]
    restarts: NotRequired[int]
    last_error: NotRequired[str | None]


class Description(TypedDict):
    service: Literal["modelserver"]
    version: str
    description: str
    routes: list[str]


class LogsQuery(Wire):
    lines: int = Field(100, ge=0)


class Logs(TypedDict):
    logs: list[str]
    total_lines: int
    returned_lines: int


def _state(model: ServedModel) -> State:
    if model.problem:
        return "failed"
    if not model.ready.is_set() or model.engine is None:
        return "loading"
    return "ok" if model.engine.state == "ready" else "restarting"


async def describe(exchange: Exchange) -> Description:
    """Describe the service."""
    text = "A language model behind the OpenAI and Anthropic APIs. See /docs."
    return {
        "service": "modelserver",
        "version": __version__,
        "description": text,
        "routes": exchange.site.routes,
    }


async def livez(exchange: Exchange) -> Probe:
    """503 once the engine cannot be restarted, which tells Kubernetes to restart the container."""
    exchange.status = 503 if exchange.model.problem else 200
    return {"status": _state(exchange.model)}


async def readyz(exchange: Exchange) -> Probe:
    """200 only while the model can serve."""
    exchange.status = 200 if _state(exchange.model) == "ok" else 503
    return {"status": _state(exchange.model)}


async def health(exchange: Exchange) -> Health:
    """Like /readyz, with details for callers who have a key."""
    report: Health = {"status": (await readyz(exchange))["status"]}
    model, engine = exchange.model, exchange.model.engine
    if not exchange.has_key:
        return report
    problem = model.problem or (engine.last_error if engine else None)
    report |= {"model": model.name, "restarts": engine.restarts if engine else 0}
    report["last_error"] = problem.message if problem else None
    if engine and (info := engine.info):
        busy = min(engine.running, info.concurrency)
        report |= {
            "backend": info.backend,
            "device": info.device,
            "threads": info.threads,
            "context_length": info.context_length,
            "cache_tokens": info.cache_tokens,
            "slots": {"total": info.concurrency, "busy": busy},
            "queue": engine.generations - busy,
        }
    return report


async def logs(query: LogsQuery, exchange: Exchange) -> Logs:
    """The latest lines of the log, oldest first."""
    kept = list(exchange.site.log.lines)
    latest = kept[max(0, len(kept) - query.lines) :]
    return {"logs": latest, "total_lines": len(kept), "returned_lines": len(latest)}

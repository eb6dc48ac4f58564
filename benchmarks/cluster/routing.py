"""Conversations behind more system prompts than one replica can cache, routed in three ways."""

import asyncio
import random
import statistics
import zlib
from collections.abc import Callable

import aiohttp

from benchmarks.client import ask
from benchmarks.cluster.bench import Bench, question, spread
from benchmarks.report import table

_SYSTEMS, _SYSTEM_TOKENS, _CACHE_TOKENS = 6, 600, 2560
_CONVERSATIONS, _TURNS, _CLIENTS = 18, 3, 2


def routing(bench: Bench) -> str:
    service = bench.deploy(replicas=2, contextLength=_CACHE_TOKENS, maxConcurrency=2)
    pods, gateway = [f"http://{pod['status']['podIP']}:8000" for pod in bench.cluster.pods("test")], bench.gateway
    ways: dict[str, Callable[[str], str]] = {
        "gateway": lambda _: gateway,
        "plain Service": lambda _: service,
        "first 100 characters": lambda opening: pods[zlib.crc32(opening[:100].encode()) % len(pods)],
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for number in range(min(3, bench.rounds)):
        for name, way in ways.items():
            runs[name].append(asyncio.run(_mean_first_token(bench, way, random.Random(number))))

    def cells(name: str, kind: int) -> list[str]:
        pairs = [(ours[kind], theirs[kind]) for ours, theirs in zip(runs["gateway"], runs[name], strict=True)]
        return [spread([theirs for _, theirs in pairs]), spread([ours / theirs for ours, theirs in pairs])]

    header = [
        "routed by",
        "mean time to first token, s",
        "the gateway's over this",
        "less first uses, s",
        "the gateway's over this",
    ]
    return table(header, ([name, *cells(name, 0), *cells(name, 1)] for name in ways))


async def _mean_first_token(bench: Bench, way: Callable[[str], str], order: random.Random) -> tuple[float, float]:
    """All prompts are new. The second figure leaves out each one's first use, which no routing can spare."""
    systems = [bench.prose.take(_SYSTEM_TOKENS) for _ in range(_SYSTEMS)] * (_CONVERSATIONS // _SYSTEMS)
    pending, waits = iter(order.sample(systems, len(systems))), dict[str, list[float]]()

    async def converse(session: aiohttp.ClientSession) -> None:
        for system in pending:
            messages = [{"role": "system", "content": system}]
            for _ in range(_TURNS):
                messages.append({"role": "user", "content": bench.prose.take(16)})
                stream = await ask(session, question("", 12) | {"messages": messages}, way(messages[1]["content"]))
                messages.append({"role": "assistant", "content": stream.text})
                waits.setdefault(system, []).append(stream.arrivals[0] - stream.began)

    # A connection for each request, as when the turns come minutes apart. So both gateways take part.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(converse(session) for _ in range(_CLIENTS)))
    means = (statistics.mean(wait for each in waits.values() for wait in each[skipped:]) for skipped in (0, 1))
    return next(means), next(means)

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
    means: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(min(3, bench.rounds)):
        for name, way in ways.items():
            means[name].append(asyncio.run(_mean_first_token(bench, way, random.Random(number))))
    rows = (
        [name, spread(values), spread([ours / theirs for ours, theirs in zip(means["gateway"], values, strict=True)])]
        for name, values in means.items()
    )
    return table(["routed by", "mean time to first token, s", "the gateway's over this"], rows)


async def _mean_first_token(bench: Bench, way: Callable[[str], str], order: random.Random) -> float:
    """All prompts are new, so each way pays for its own cold start."""
    systems = [bench.prose.take(_SYSTEM_TOKENS) for _ in range(_SYSTEMS)] * (_CONVERSATIONS // _SYSTEMS)
    pending, waits = iter(order.sample(systems, len(systems))), []

    async def converse(session: aiohttp.ClientSession) -> None:
        for system in pending:
            messages = [{"role": "system", "content": system}]
            for _ in range(_TURNS):
                messages.append({"role": "user", "content": bench.prose.take(16)})
                stream = await ask(session, question("", 12) | {"messages": messages}, way(messages[1]["content"]))
                messages.append({"role": "assistant", "content": stream.text})
                waits.append(stream.arrivals[0] - stream.began)

    # A connection for each request, as when the turns come minutes apart. So both gateways take part.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(converse(session) for _ in range(_CLIENTS)))
    return statistics.mean(waits)

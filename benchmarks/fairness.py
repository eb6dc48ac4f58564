"""A quiet caller's time to first token beside one abusive caller, against the same slots busy with polite ones."""

import asyncio
import contextlib
import dataclasses
import math
import random
import statistics
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.abuse import Abuser
from benchmarks.client import ask
from benchmarks.report import table
from benchmarks.servers import MODELS, OURS, serving, started, weights_for
from benchmarks.workloads import Prose

_SLOTS = 8
_ANSWER_TOKENS = 64
_PROMPT_TOKENS = 30
_SAMPLES = 60
# The quiet caller waits this many times its idle time to first token between requests, so that it adds little load.
_QUIET_FACTOR = 6
_SHORTEST_INTERVAL_SECONDS = 0.4
_LEAD_INTERVALS = 5
_GIVE_UP_INTERVALS = 50
_POLITE_KEYS = [f"sk-polite-{index}" for index in range(_SLOTS)]
_QUIET_KEY = "sk-quiet"
_ABUSIVE_KEY = "sk-abusive"


@dataclasses.dataclass(frozen=True)
class _Comparison:
    polite_seconds: list[float]
    abusive_seconds: list[float]
    abuse_outcomes: Counter[str]


def fairness(models: Sequence[str], seed: int) -> str:
    prose = Prose(weights_for("transformers"), seed)
    rows, notes = [], []
    for model in models:
        for setup, replicas in (("one replica", 1), ("gateway, two replicas", 2)):
            spec = MODELS[model] | {"replicas": replicas, "maxConcurrency": _SLOTS // replicas}
            found = _compare_on(spec, prose, random.Random(seed))
            polite, abusive = found.polite_seconds, found.abusive_seconds
            ratio = f"**{_p95(abusive) / _p95(polite):.2f}**"
            rows.append([model, setup, _summary(polite), _summary(abusive), ratio])
            outcomes = ", ".join(f"{name}: {count}" for name, count in sorted(found.abuse_outcomes.items()))
            notes.append(f"The abusive caller's requests ({model}, {setup}): {outcomes}.\n")
    header = ["model", "server", "beside polite callers", "beside an abusive one", "ratio of the p95s (at most 2)"]
    return "\n".join([table(header, rows), *notes])


def _compare_on(spec: dict[str, Any], prose: Prose, dice: random.Random) -> _Comparison:
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys")
        keys.write_text("\n".join([_QUIET_KEY, _ABUSIVE_KEY, *_POLITE_KEYS]))
        contender = serving(OURS, spec)
        with started(
            dataclasses.replace(contender, command=[*contender.command, f"--api-keys={keys}"]), None
        ) as server:
            if spec["replicas"] > 1:
                server.wait_for_log("Serving ")
            return uvloop.run(_compare(server.url, prose, dice))


async def _compare(url: str, prose: Prose, dice: random.Random) -> _Comparison:
    async with contextlib.AsyncExitStack() as stack:

        async def session_for(key: str) -> aiohttp.ClientSession:
            headers = {"authorization": f"Bearer {key}"}
            session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())
            return await stack.enter_async_context(session)

        quiet = _QuietCaller(await session_for(_QUIET_KEY), url, prose)
        await quiet.choose_interval()
        async with _in_background([_ask_politely(await session_for(key), url, prose, dice) for key in _POLITE_KEYS]):
            polite_seconds = await quiet.sample(dice)
        abuser = Abuser(await session_for(_ABUSIVE_KEY), url, _ABUSIVE_KEY, _ANSWER_TOKENS)
        async with _in_background(abuser.loops()):
            abusive_seconds = await quiet.sample(dice)
    return _Comparison(polite_seconds, abusive_seconds, abuser.outcomes)


class _QuietCaller:
    """Asks for one short answer now and then, whether or not the last has come."""

    def __init__(self, session: aiohttp.ClientSession, url: str, prose: Prose) -> None:
        self._session = session
        self._url = url
        self._prose = prose
        self._interval = _SHORTEST_INTERVAL_SECONDS

    async def choose_interval(self) -> None:
        idle_seconds = statistics.median([await self._time_to_first_token() for _ in range(5)])
        if math.isinf(idle_seconds):
            raise RuntimeError("The idle server does not answer the quiet caller.")
        self._interval = max(_SHORTEST_INTERVAL_SECONDS, _QUIET_FACTOR * idle_seconds)

    async def sample(self, dice: random.Random) -> list[float]:
        await asyncio.sleep(_LEAD_INTERVALS * self._interval)
        requests = []
        for _ in range(_SAMPLES):
            requests.append(asyncio.create_task(self._time_to_first_token()))
            await asyncio.sleep(self._interval * dice.uniform(0.5, 1.5))
        return list(await asyncio.gather(*requests))

    async def _time_to_first_token(self) -> float:
        """A request that is refused or times out counts as infinitely slow."""
        try:
            async with asyncio.timeout(_GIVE_UP_INTERVALS * self._interval):
                stream = await ask(self._session, _request(self._prose, 2), self._url)
        except (RuntimeError, TimeoutError, aiohttp.ClientError):
            return math.inf
        return stream.arrivals[0] - stream.began if stream.arrivals else math.inf


async def _ask_politely(session: aiohttp.ClientSession, url: str, prose: Prose, dice: random.Random) -> None:
    """Keep one slot busy."""
    while True:
        await ask(session, _request(prose, dice.randint(_ANSWER_TOKENS // 2, _ANSWER_TOKENS * 3 // 2)), url)


def _request(prose: Prose, tokens: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": prose.take(_PROMPT_TOKENS)}]
    return {"model": "bench", "messages": messages, "max_tokens": tokens, "ignore_eos": True}


@contextlib.asynccontextmanager
async def _in_background(loops: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run the loops until the block ends. If one fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop) for loop in loops]
        yield
        for task in tasks:
            task.cancel()


def _p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def _summary(seconds: Sequence[float]) -> str:
    failed = sum(math.isinf(value) for value in seconds)
    return f"p95 {_p95(seconds):.2f} s, median {statistics.median(seconds):.2f} s, {failed} of {len(seconds)} failed"

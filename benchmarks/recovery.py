"""From killing the engine to a stream's next token, against starting llama-server and reading the same prompt."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.client import Stream, ask
from benchmarks.peers import llama_servers
from benchmarks.report import table
from benchmarks.servers import MODELS, OURS, Contender, Running, serving, started, weights_for, weights_of
from benchmarks.workloads import Prose

_PROMPT_TOKENS = 400
_TOKENS_BEFORE_KILL = 10
_ANSWER_TOKENS = 64


def recovery(models: Sequence[str], rounds: int, seed: int, llama_server: Path | None) -> str:
    prose = Prose(weights_for("transformers"), seed)
    rows = []
    for model in models:
        [rival] = llama_servers(weights_of(MODELS[model]), [""], program=llama_server)
        start_to_first_token(rival, _request("Hello"))  # Brings the program and the file into the page cache.
        ours, theirs = [], []
        for _ in range(rounds):
            request = _request(prose.take(_PROMPT_TOKENS))
            with started(serving(OURS, MODELS[model]), None) as server:
                ours.append(uvloop.run(_kill_to_next_token(server, request)))
            theirs.append(start_to_first_token(rival, request))
        ratios = [our_seconds / their_seconds for our_seconds, their_seconds in zip(ours, theirs, strict=True)]
        rows.append([model, *map(spread, (ours, theirs, ratios))])
    header = ["model", "killed engine to next token, s", "llama-server's start to first token, s", "ratio (at most 1)"]
    return table(header, rows)


def _request(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": _ANSWER_TOKENS, "ignore_eos": True}


async def _kill_to_next_token(server: Running, request: dict[str, Any]) -> float:
    [engine] = server.process.children()
    stream = Stream()
    async with aiohttp.ClientSession(server.url) as session:
        answer = asyncio.create_task(ask(session, request, stream=stream))
        while len(stream.arrivals) < _TOKENS_BEFORE_KILL and not answer.done():  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        killed_at = time.perf_counter()
        engine.kill()
        await answer
        async with session.get("/health") as health:
            is_ready_again = health.status == 200 and (await health.json())["restarts"] == 1
    if not is_ready_again:
        raise RuntimeError("The kill did not fall within the answer.")
    # Tokens that were already on their way arrive just after the kill. The new engine's first ends the longest gap.
    gaps = itertools.pairwise([killed_at, *(arrival for arrival in stream.arrivals if arrival > killed_at)])
    _, resumed_at = max(gaps, key=lambda gap: gap[1] - gap[0])
    return resumed_at - killed_at


def start_to_first_token(contender: Contender, request: dict[str, Any]) -> float:
    async def first_token(url: str) -> float:
        async with aiohttp.ClientSession(url) as session:
            return (await ask(session, request | {"max_tokens": 4})).arrivals[0]

    with started(contender, None) as server:
        return uvloop.run(first_token(server.url)) - server.began


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

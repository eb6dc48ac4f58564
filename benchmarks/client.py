"""Plays a workload against a server, and times what arrives."""

import asyncio
import itertools
import json
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    """Output tokens over the whole run."""
    first_token_seconds: float
    """The median over requests."""
    p99_gap_seconds: float
    """Of the gaps between two pieces of content in a stream."""


@dataclass
class Stream:
    began: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    text: str = ""


async def play(
    workload: Workload,
    url: str,
    extra: dict[str, Any],
    request_seconds: float = 900,
    by_client: Sequence[dict[str, Any]] = ({},),
) -> Timing:
    """`extra` holds what this server needs in order to write exactly the tokens asked for.

    The clients take turns at `by_client`, each for further fields of its own.
    """
    settings = {"temperature": workload.temperature, **extra}
    pending, streams = iter(workload.turns()), []

    async def converse(session: aiohttp.ClientSession, own_fields: dict[str, Any]) -> None:
        for turns in pending:
            messages = [{"role": "system", "content": workload.system}] if workload.system else []
            for turn in turns:
                await asyncio.sleep(turn.delay)
                messages.append({"role": "user", "content": turn.text})
                body = {"messages": messages, "max_tokens": turn.output_tokens, **settings, **own_fields}
                streams.append(stream := await ask(session, body))
                messages.append({"role": "assistant", "content": stream.text})

    # A connection for each request: a peer may close an idle one just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=request_seconds)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        began = time.perf_counter()
        clients = itertools.islice(itertools.cycle(by_client), workload.clients)
        await asyncio.gather(*(converse(session, own_fields) for own_fields in clients))
        ended = time.perf_counter()
    tokens = len(streams) * workload.output_tokens
    if not workload.counts_prompts:
        began, tokens = min(stream.arrivals[0] for stream in streams), tokens - 1
    gaps = sorted(after - before for stream in streams for before, after in itertools.pairwise(stream.arrivals))
    return Timing(
        tokens / (ended - began),
        statistics.median(stream.arrivals[0] - stream.began for stream in streams if stream.arrivals),
        gaps[math.ceil(0.99 * len(gaps)) - 1] if gaps else 0.0,
    )


async def ask(
    session: aiohttp.ClientSession, body: dict[str, Any], url: str = "", stream: Stream | None = None
) -> Stream:
    """Stream one chat. A caller that wants to watch the answer arrive passes its own `stream`."""
    stream, reason, counted = stream or Stream(), None, None
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"The server answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
            for choice in chunk["choices"]:
                reason = choice.get("finish_reason") or reason
                if text := choice["delta"].get("content"):
                    stream.arrivals.append(time.perf_counter())
                    stream.text += text
    if reason != "length" or counted not in (None, body["max_tokens"]):
        raise RuntimeError(f"An answer was not {body['max_tokens']} tokens long: {counted}, ended by {reason}.")
    return stream

"""Time to the next turn's first token, with four times more conversations than the KV cache holds."""

import asyncio
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks import peers, report
from benchmarks.client import ask
from benchmarks.servers import MODELS, OURS, Contender, serving, started, weights_for, weights_of
from benchmarks.workloads import Prose

_CONVERSATION_TOKENS = 4096
# With the template, two more turns and the answers, a conversation stays within the above.
_FIRST_TURN_TOKENS = 3950
_NEXT_TURN_TOKENS = 20
_ANSWER_TOKENS = 8
_NEXT_TURNS = 2
_OVERCOMMITMENT = 4


class _Timing(NamedTuple):
    computed: list[float]
    """The seconds to the first token of each conversation's first turn."""
    next_turns: list[float]


def parking(models: Sequence[str], seed: int, llama_server: Path | None) -> str:
    rows = []
    for model in models:
        # The larger model takes minutes for each first turn, so its cache holds only one conversation.
        held = 4 if model.startswith("135M") else 1
        prose = Prose(weights_for("transformers"), seed)
        conversations = [
            [_first_turn(prose), *(prose.take(_NEXT_TURN_TOKENS) for _ in range(_NEXT_TURNS))]
            for _ in range(held * _OVERCOMMITMENT)
        ]
        for contender in _contenders(model, held * _CONVERSATION_TOKENS, llama_server):
            with started(contender, memory_seconds=None) as server:
                if contender.name == OURS:
                    assert server.health["cache_tokens"] == held * _CONVERSATION_TOKENS, server.health
                timing = asyncio.run(_play(server.url, conversations))
            computed, next_turn = statistics.median(timing.computed), statistics.median(timing.next_turns)
            seconds = [f"{value:.2f}" for value in (computed, next_turn, max(timing.next_turns))]
            rows.append((model, contender.name, *seconds, f"{computed / next_turn:.0f}x"))
    return report.table(("model", "server", "computed", "next turn", "slowest next turn", "sooner by"), rows)


def _first_turn(prose: Prose) -> str:
    # There is too little prose to take this much at once.
    return " ".join(prose.take(_FIRST_TURN_TOKENS // 10) for _ in range(10))


def _contenders(model: str, cache_tokens: int, llama_server: Path | None) -> list[Contender]:
    sizes = {"contextLength": _CONVERSATION_TOKENS, "maxConcurrency": cache_tokens // 1024}
    # Its fastest way: slots that do not share a cache, and memory for every other conversation.
    flags = f"--ctx-size {cache_tokens} -np {cache_tokens // _CONVERSATION_TOKENS} --cache-ram 8192"
    rivals = peers.llama_servers(weights_of(MODELS[model]), [flags], program=llama_server)
    return [serving(OURS, MODELS[model] | sizes), *rivals]


async def _play(url: str, conversations: list[list[str]]) -> _Timing:
    """Take the conversations in turn, so that each has left the KV cache before it goes on."""
    histories: list[list[dict[str, str]]] = [[] for _ in conversations]
    timing = _Timing([], [])
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=900)) as session:
        for turn in range(1 + _NEXT_TURNS):
            for texts, history in zip(conversations, histories, strict=True):
                history.append({"role": "user", "content": texts[turn]})
                body = {"messages": history, "max_tokens": _ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
                stream = await ask(session, body)
                history.append({"role": "assistant", "content": stream.text})
                (timing.next_turns if turn else timing.computed).append(stream.arrivals[0] - stream.began)
    return timing

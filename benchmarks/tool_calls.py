"""Checks every automatic tool call that a real model opens against its tool's whole schema."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import aiohttp
import jsonschema

from benchmarks import report
from benchmarks.servers import MODELS, OURS, serving, started
from benchmarks.tool_call_cases import Case, cases

_CLIENTS = 10
_MAX_TOKENS = 200
_COLUMNS = ("prompts", "without a call", "valid calls", "cut off", "invalid")


def tool_calls(models: Sequence[str], seed: int) -> str:
    rows = []
    invalid: list[str] = []
    for model in models:
        with started(serving(OURS, MODELS[model]), memory_seconds=None) as server:
            counts = asyncio.run(_ask_all(server.url, seed, invalid))
        rows.append((model, *(counts[column] for column in _COLUMNS)))
    return report.table(("model", *_COLUMNS), rows) + "".join(f"\nInvalid: {call}" for call in invalid)


async def _ask_all(url: str, seed: int, invalid: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    pending = enumerate(cases())

    async def client(session: aiohttp.ClientSession) -> None:
        for number, case in pending:
            choice = await _ask(session, case, seed + number)
            calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
            counts.update(["prompts"] if calls else ["prompts", "without a call"])
            for call in calls:
                if _is_valid(call, case):
                    counts["valid calls"] += 1
                elif call is calls[-1] and choice["finish_reason"] == "length":
                    counts["cut off"] += 1
                else:
                    counts["invalid"] += 1
                    invalid.append(json.dumps(call))

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=1800)) as session:
        await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))
    return counts


async def _ask(session: aiohttp.ClientSession, case: Case, seed: int) -> Any:
    body = {
        "messages": [{"role": "user", "content": case.prompt}],
        "tools": [{"type": "function", "function": tool} for tool in case.tools],
        "max_tokens": _MAX_TOKENS,
        "temperature": 0.7,
        "seed": seed,
    }
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        return (await reply.json())["choices"][0]


def _is_valid(call: dict[str, str], case: Case) -> bool:
    schemas = {tool["name"]: tool["parameters"] for tool in case.tools}
    try:
        arguments = json.loads(call["arguments"])
        jsonschema.validate(arguments, schemas[call["name"]], format_checker=jsonschema.FormatChecker())
    except (ValueError, KeyError, jsonschema.ValidationError):
        return False
    return True

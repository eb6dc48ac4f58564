"""Time to the first token of a question about a picture, and how long another stream stands still meanwhile."""

import asyncio
import base64
import io
import statistics
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from PIL import Image

from benchmarks import peers, report
from benchmarks.client import Stream, ask
from benchmarks.servers import DEV_CACHE, OURS, serving, started
from modelserver_core.spec.resource import Spec
from modelserver_serving.weights.obtain import obtain

_SPEC = {"model": "hf://HuggingFaceTB/SmolVLM-256M-Instruct", "quantization": "q8_0"}


class _Timing(NamedTuple):
    new_picture: float
    next_turn: float
    longest_gap: float


def images(rounds: int, seed: int, llama_server: Path | None) -> str:
    files = obtain(Spec.model_validate(_SPEC), DEV_CACHE / "models", lambda *_: None)
    [rival] = peers.llama_servers(files.path, [f"--mmproj {files.projector}"], program=llama_server)
    contenders = [serving(OURS, _SPEC), replace(rival, name="llama-server")]
    timings: dict[str, list[_Timing]] = defaultdict(list)
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            with started(contender, memory_seconds=None) as server:
                timings[contender.name].append(asyncio.run(_play(server.url, seed + number)))

    def figure(seconds: tuple[float, ...]) -> str:
        return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"

    rows = [(name, *map(figure, zip(*runs, strict=True))) for name, runs in timings.items()]
    return report.table(("server", "new picture, s", "next turn, s", "another stream's longest gap, s"), rows)


async def _play(url: str, seed: int) -> _Timing:
    random = np.random.default_rng(seed)
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=900)) as session:
        await ask(session, _body([_user("Hello.")]))
        messages = [_question_about_new_picture(random)]
        first = await ask(session, _body(messages))
        second = await ask(session, _body([*messages, {"role": "assistant", "content": first.text}, _user("Why?")]))

        other = Stream()
        counting = _body([_user("Count to a thousand: 1, 2, 3,")], max_tokens=6000)
        streaming = asyncio.create_task(ask(session, counting, stream=other))
        await asyncio.sleep(1)
        await ask(session, _body([_question_about_new_picture(random)]))
        streaming.cancel()
    longest_gap = max(after - before for before, after in pairwise(other.arrivals))
    return _Timing(first.arrivals[0] - first.began, second.arrivals[0] - second.began, longest_gap)


def _question_about_new_picture(random: np.random.Generator) -> dict[str, Any]:
    file = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((1024, 768)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return _user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}])


def _user(content: object) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _body(messages: list[dict[str, Any]], max_tokens: int = 4) -> dict[str, Any]:
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}

"""Runs in a pod: stream.py URL CLIENTS [KEY]. Streams to all clients at once and reports what arrived in what order."""

import asyncio
import json
import sys

import httpx2


async def main(url, clients, key="none"):
    arrivals, texts, models = [], [""] * int(clients), set()

    async def stream(client, index):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"messages": question, "stream": True, "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        async with client.stream("POST", url, json=body, headers={"Authorization": f"Bearer {key}"}) as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    models.add(chunk["model"])
                    if text := chunk["choices"][0]["delta"].get("content"):
                        arrivals.append(index)
                        texts[index] += text
            return reply.status_code

    # Retries, since kube-proxy learns of a ready pod a moment after its status does.
    async with httpx2.AsyncClient(timeout=200, transport=httpx2.AsyncHTTPTransport(retries=6)) as client:
        statuses = await asyncio.gather(*(stream(client, index) for index in range(len(texts))))
    print(json.dumps({"statuses": statuses, "texts": texts, "arrivals": arrivals, "models": sorted(models)}))


asyncio.run(main(*sys.argv[1:]))

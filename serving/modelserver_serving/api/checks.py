"""Runs one of a rollout's checks for the operator: answers its request, and matches the answer."""

import asyncio
from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import Response
from pydantic_core import SchemaError, SchemaValidator, core_schema
from starlette.exceptions import HTTPException

from modelserver_core.protocol.checks import MAX_QUOTED_CHARACTERS, CheckResult
from modelserver_core.protocol.errors import RequestError, RetryLaterError
from modelserver_core.protocol.routes import Route
from modelserver_core.spec.canary import Check
from modelserver_serving.api import rerank
from modelserver_serving.api.anthropic import messages
from modelserver_serving.api.endpoint import Endpoint
from modelserver_serving.api.openai import chat, completions, embeddings, responses
from modelserver_serving.api.parsing import RequestSchema, parse_request
from modelserver_serving.api.request_context import RequestContext

_ENDPOINTS = {
    endpoint.route.path: endpoint
    for endpoint in (
        Endpoint(Route.CHAT_COMPLETIONS, chat.chat_completions),
        Endpoint(Route.COMPLETIONS, completions.completions),
        Endpoint(Route.RESPONSES, responses.responses),
        Endpoint(Route.MESSAGES, messages.messages),
        Endpoint(Route.EMBEDDINGS, embeddings.embeddings),
        Endpoint(Route.RERANK, rerank.rerank),
    )
}
_MAX_MATCHED_CHARACTERS = 2**16


class CheckRequest(RequestSchema):
    check: Check


async def run_check(body: CheckRequest, context: RequestContext) -> Response:
    """Run a check, and reply with a `CheckResult`. It is not counted as traffic by which the revision is judged."""
    if not context.sender.has_credential:
        raise HTTPException(404)
    result = await _result(body.check, context)
    return Response(result.model_dump_json(), media_type="application/json")


async def _result(check: Check, context: RequestContext) -> CheckResult:
    try:
        async with asyncio.timeout(check.timeout_seconds):
            reply = await _reply(check, context)
    except TimeoutError:
        return _failed(f"There was no answer within {check.timeout_seconds} s.")
    except RetryLaterError:
        return CheckResult(outcome="busy")
    except RequestError as error:
        if error.status == 429:  # The queue or the request memory is full.
            return CheckResult(outcome="busy")
        return _failed(f"The request failed with status {error.status}.", str(error))
    except Exception:
        return _failed("The request failed with status 500.", str(context.report_unexpected_error()))
    return await asyncio.to_thread(_match, check, reply)


async def _reply(check: Check, context: RequestContext) -> Any:
    """Return what a client would get for the check's request, unstreamed."""
    endpoint = _ENDPOINTS[check.path]
    assert endpoint.request_type is not None
    body = {"model": context.model.name, **check.request, "stream": False}
    request = parse_request(msgspec.json.encode(body), endpoint.request_type)
    await context.select_model(getattr(request, "model", ""))
    return await endpoint.handler(request, context)


def _match(check: Check, reply: Any) -> CheckResult:
    answer = _answer(check.path, msgspec.to_builtins(reply))[:_MAX_MATCHED_CHARACTERS]
    if check.contains and check.contains not in answer:
        return _failed(f"The answer does not contain {check.contains!r}.", answer)
    if check.matches:
        try:
            # Pydantic's engine, unlike Python's, takes time in proportion to the text, whatever the pattern.
            pattern = SchemaValidator(core_schema.str_schema(pattern=check.matches, regex_engine="rust-regex"))
        except SchemaError as error:
            return _failed(f"`matches` is not a valid pattern: {str(error).splitlines()[-1].strip()}")
        if not pattern.isinstance_python(answer):
            return _failed(f"The answer does not match {check.matches!r}.", answer)
    return CheckResult(outcome="passed")


def _answer(path: str, reply: dict[str, Any]) -> str:
    if path in (Route.EMBEDDINGS.path, Route.RERANK.path):
        return msgspec.json.encode(reply).decode()
    return "\n".join(part for part in _generated_parts(path, reply) if part)


def _generated_parts(path: str, reply: dict[str, Any]) -> Iterator[str | None]:
    """Yield a reply's text and its tool calls, but not its reasoning."""
    if path == Route.COMPLETIONS.path:
        yield from (choice["text"] for choice in reply["choices"])
    elif path == Route.CHAT_COMPLETIONS.path:
        for choice in reply["choices"]:
            yield choice["message"].get("content")
            for call in choice["message"].get("tool_calls") or ():
                yield f"{call['function']['name']}({call['function']['arguments']})"
    elif path == Route.MESSAGES.path:
        for block in reply["content"]:
            if block["type"] == "tool_use":
                yield f"{block['name']}({msgspec.json.encode(block['input']).decode()})"
            else:
                yield block.get("text")
    else:
        for item in reply["output"]:
            if item["type"] == "message":
                yield from (part.get("text") for part in item["content"])
            elif "name" in item:
                yield f"{item['name']}({item.get('arguments', item.get('input', ''))})"


def _failed(message: str, answer: str = "") -> CheckResult:
    return CheckResult(outcome="failed", message=message[:MAX_QUOTED_CHARACTERS], answer=answer[:MAX_QUOTED_CHARACTERS])

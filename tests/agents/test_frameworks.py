"""Agent frameworks, unmodified, finish a loop of two tool calls. Each tool's result scripts the model's next turn."""

import json

import pytest

from tests.support.scripted_engine import script, script_call

FORECAST = {"degrees": 7}
ANSWER = script(json.dumps(FORECAST))
CASES = [
    *[("python", "openai_agents.py", api, ANSWER) for api in ("chat", "responses", "stored")],
    *[("python", "pydantic_agent.py", api, script_call("final_result", FORECAST)) for api in ("chat", "responses")],
    ("python", "pydantic_agent.py", "messages", script_call("final_result", FORECAST)),
    *[("python", "langchain_agent.py", api, ANSWER) for api in ("chat", "responses", "messages", "ollama")],
    *[("node", "vercel_agent.js", api, ANSWER) for api in ("chat", "responses", "messages")],
]


@pytest.mark.parametrize(("interpreter", "program", "api", "last_turn"), CASES, ids=[" ".join(c[1:3]) for c in CASES])
def test_framework_calls_two_tools_and_gets_its_answer(qwen, run, interpreter, program, api, last_turn):
    turns = [script_call("locate", {"city": "Tromsø"}), script_call("measure", {"station": 12}), last_turn]
    output = run(interpreter, program, qwen.url, api, *turns)
    assert json.loads(output) == {"calls": [["locate", "Tromsø"], ["measure", 12]], "answer": FORECAST}

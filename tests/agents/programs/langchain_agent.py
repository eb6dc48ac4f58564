"""A tool loop in LangChain. Arguments: the server's URL, the API, the prompt, and each tool's result."""

import json
import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

url, api, prompt, *results = sys.argv[1:]
calls = []


def locate(city: str) -> str:
    """Finds a city's weather station."""
    calls.append(["locate", city])
    return results[0]


def measure(station: int) -> str:
    """Reads a station's thermometer."""
    calls.append(["measure", station])
    return results[1]


common = {"model": "local", "api_key": "none", "streaming": True}
if api == "messages":
    model = ChatAnthropic(base_url=url, **common)
elif api == "ollama":
    model = ChatOllama(base_url=url, model="test", validate_model_on_init=True)
else:
    model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=api == "responses", **common)
state = create_agent(model, [locate, measure]).invoke({"messages": [{"role": "user", "content": prompt}]})
print(json.dumps({"calls": calls, "answer": json.loads(state["messages"][-1].text)}))

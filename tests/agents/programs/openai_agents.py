"""A tool loop in the OpenAI Agents SDK. Arguments: the server's URL, the API, the prompt, and each tool's result."""

import json
import sys

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic import BaseModel

url, api, prompt, *results = sys.argv[1:]
calls = []


class Forecast(BaseModel):
    degrees: int


@function_tool
def locate(city: str) -> str:
    """Finds a city's weather station."""
    calls.append(["locate", city])
    return results[0]


@function_tool
def measure(station: int) -> str:
    """Reads a station's thermometer."""
    calls.append(["measure", station])
    return results[1]


set_tracing_disabled(True)
model_class = OpenAIChatCompletionsModel if api == "chat" else OpenAIResponsesModel
model = model_class("local", AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
agent = Agent("forecaster", model=model, tools=[locate, measure], output_type=Forecast)
result = Runner.run_sync(agent, prompt, auto_previous_response_id=api == "stored")
print(json.dumps({"calls": calls, "answer": result.final_output.model_dump()}))

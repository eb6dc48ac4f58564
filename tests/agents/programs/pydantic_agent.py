"""A tool loop in Pydantic AI. Arguments: the server's URL, the API, the prompt, and each tool's result."""

import json
import sys

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, api, prompt, *results = sys.argv[1:]
calls = []


class Forecast(BaseModel):
    degrees: int


def locate(city: str) -> str:
    """Finds a city's weather station."""
    calls.append(["locate", city])
    return results[0]


def measure(station: int) -> str:
    """Reads a station's thermometer."""
    calls.append(["measure", station])
    return results[1]


if api == "messages":
    model = AnthropicModel("local", provider=AnthropicProvider(base_url=url, api_key="none"))
else:
    model_class = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    model = model_class("local", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
result = Agent(model, tools=[locate, measure], output_type=Forecast).run_sync(prompt)
print(json.dumps({"calls": calls, "answer": result.output.model_dump()}))

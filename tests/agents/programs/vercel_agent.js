// A tool loop in the Vercel AI SDK. Arguments: the server's URL, the API, the prompt, and each tool's result.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, api, prompt, ...results] = process.argv.slice(2);
const calls = [];

const settings = { baseURL: `${url}/v1`, apiKey: "none" };
const model = api === "messages" ? createAnthropic(settings)("local") : createOpenAI(settings)[api]("local");
const tools = {
  locate: tool({
    description: "Finds a city's weather station.",
    inputSchema: z.object({
      city: z.string(),
      notify: z.email().optional(),
      labels: z.record(z.string(), z.string()).optional(),
    }),
    execute: async ({ city }) => (calls.push(["locate", city]), results[0]),
  }),
  measure: tool({
    description: "Reads a station's thermometer.",
    inputSchema: z.object({ station: z.int() }),
    execute: async ({ station }) => (calls.push(["measure", station]), results[1]),
  }),
};
const result = streamText({ model, tools, prompt, stopWhen: stepCountIs(5) });
console.log(JSON.stringify({ answer: JSON.parse(await result.text), calls }));

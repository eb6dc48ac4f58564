import OpenAI from "openai";

const client = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none", maxRetries: 0 });
const question = "What is the capital of France?";
const request = { model: "any", messages: [{ role: "user", content: question }], temperature: 0 };
const parameters = { type: "object", properties: { country: { enum: ["France", "Peru"] } }, required: ["country"] };

const chat = await client.chat.completions.stream({ ...request, max_tokens: 7 }).finalContent();
const called = await client.chat.completions
  .stream({
    ...request,
    tools: [{ type: "function", function: { name: "place", parameters } }],
    tool_choice: { type: "function", function: { name: "place" } },
  })
  .finalMessage();
const response = await client.responses
  .stream({ model: "any", input: question, temperature: 0, max_output_tokens: 7 })
  .finalResponse();
const { status, param } = await client.chat.completions.create({ ...request, temperature: 9 }).catch((error) => error);

console.log(
  JSON.stringify({
    chat,
    call: JSON.parse(called.tool_calls[0].function.arguments),
    response: response.output[0].content[0].text,
    error: { status, param },
  }),
);

import { Ollama } from "ollama";

const client = new Ollama({ host: process.argv[2] });
const [{ model }] = (await client.list()).models;
const options = { temperature: 0, num_predict: 20 };
const messages = [{ role: "user", content: "What is the capital of France?" }];

let streamed = "";
for await (const part of await client.chat({ model, messages, options, stream: true })) streamed += part.message.content;
const generated = await client.generate({ model, prompt: messages[0].content, options });
const refusal = await client.pull({ model }).catch((error) => error.message);
const { capabilities } = await client.show({ model });
const loaded = (await client.ps()).models.map((entry) => entry.name);
console.log(JSON.stringify({ streamed, generated: generated.response, refusal, capabilities, loaded }));

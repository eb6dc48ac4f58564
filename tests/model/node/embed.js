import OpenAI from "openai";

const client = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none", maxRetries: 0 });
const reply = await client.embeddings.create({ model: "any", input: "A cat sat." });
console.log(JSON.stringify(reply.data[0].embedding));

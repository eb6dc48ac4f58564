let conversation = [];

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The answer broke off.");
}

view("chat", async (input, output, signal) => {
  const turns = find("#turns"), history = conversation, system = find("#system").value, tick = speedometer(output);
  const question = { role: "user", content: input.value };
  const [asked, answer] = [element("div", "turn user", question.content), element("div", "turn assistant")];
  const [reasoning, text] = [element("span", "reasoning"), element("span")];
  answer.append(reasoning, text);
  turns.append(asked, answer);
  turns.scrollTop = turns.scrollHeight;
  input.value = "";
  try {
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, question];
    const body = { ...sampling(), messages, stream: true, stream_options: { include_usage: true } };
    for await (const chunk of chunksOf(await call("v1/chat/completions", body, signal))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const delta = chunk.choices[0]?.delta ?? {};
      const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      reasoning.append(delta.reasoning ?? "");
      text.append(delta.content ?? "");
      if (delta.content || delta.reasoning || chunk.usage) tick(chunk.usage?.completion_tokens);
      if (follows) turns.scrollTop = turns.scrollHeight;
    }
  } finally {
    if (answer.textContent) {
      history.push(question, { role: "assistant", content: text.textContent });
    } else {
      // A question that got nowhere goes back, to be sent again.
      asked.remove();
      answer.remove();
      input.value ||= question.content;
    }
  }
});

find("#clear").addEventListener("click", () => {
  conversation = [];
  find("#chat .stop").click();
  find("#turns").replaceChildren();
  find("#chat output").value = "";
});

// The Chat view: a conversation over /v1/chat/completions.

// A reader who is within this many pixels of the end is kept at the end as the answer grows.
const FOLLOW_PIXELS = 40;

let conversation = [];

// Yields the JSON of each server-sent event. Throws if the stream ends before [DONE].
async function* streamedChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The answer broke off.");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

setUpView("chat", async (input, output, signal) => {
  // "New chat" replaces `conversation`, and an answer that is still running must not land in the new one.
  const history = conversation;
  const questionText = input.value;
  const pictures = takePictures();
  const question = { role: "user", content: questionText };
  if (pictures.length > 0) {
    const pictureParts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    question.content = [...pictureParts, { type: "text", text: questionText }];
  }
  const messages = [...history, question];
  const systemPrompt = find("#system").value;
  if (systemPrompt) messages.unshift({ role: "system", content: systemPrompt });

  const turns = find("#turns");
  const questionTurn = createElement("div", "turn user", questionText);
  questionTurn.prepend(...pictures.map(createPicture));
  const answerTurn = createElement("div", "turn assistant");
  const reasoning = createElement("span", "reasoning");
  const text = createElement("span");
  answerTurn.append(reasoning, text);
  turns.append(questionTurn, answerTurn);
  scrollToEnd(turns);
  input.value = "";

  const countToken = tokenCounter(output);
  try {
    const body = { ...samplingFields(), messages, stream: true, stream_options: { include_usage: true } };
    const response = await sendRequest("v1/chat/completions", body, signal);
    for await (const chunk of streamedChunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const delta = chunk.choices[0]?.delta ?? {};
      const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_PIXELS;
      reasoning.append(delta.reasoning ?? "");
      text.append(delta.content ?? "");
      if (delta.content || delta.reasoning || chunk.usage) countToken(chunk.usage?.completion_tokens);
      if (isAtEnd) scrollToEnd(turns);
    }
  } finally {
    if (answerTurn.textContent) {
      history.push(question, { role: "assistant", content: text.textContent });
    } else {
      // A question that got no answer goes back into the input, to be sent again.
      questionTurn.remove();
      answerTurn.remove();
      input.value ||= questionText;
      pictures.forEach(attachPicture);
    }
  }
});

find("#clear").addEventListener("click", () => {
  conversation = [];
  find("#chat .stop").click();
  find("#turns").replaceChildren();
  find("#chat output").value = "";
});

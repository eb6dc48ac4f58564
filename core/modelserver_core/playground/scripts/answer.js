// One answer of one model: its reasoning, text and tool calls, and how it ended.

class Answer {
  problem = null;
  #actions;
  #reasoning = new StreamedMarkdown();
  #text = new StreamedMarkdown();
  #toolCalls = new ToolCalls();
  #details = createElement("details", "reasoning", createElement("summary", "", "Reasoning"), this.#reasoning.element);
  #figures = createElement("span", "figures", "Waiting for the model…");
  #countToken = tokenCounter();
  #finishReason = null;
  #usage = null;

  // `actions` has what the answer's buttons call: `retry`, `sendResults` and `newChat`.
  constructor(request, actions) {
    this.request = request;
    this.#actions = actions;
    this.#details.hidden = true;
    this.#text.element.classList.add("text");
    const header = createElement("div", "byline", createElement("strong", "author", request.model), this.#figures);
    this.element = createElement("article", "answer", header, this.#details, this.#text.element, this.#toolCalls.element);
  }

  get isEmpty() {
    return this.#reasoning.text === "" && this.#text.text === "" && this.#toolCalls.isEmpty;
  }

  // Returns what this answer adds to the conversation.
  messages() {
    if (this.isEmpty) return [];
    const message = { role: "assistant", content: this.#text.text, ...this.#toolCalls.asFields() };
    // A model needs its reasoning back only to go on after a tool call.
    if (message.tool_calls && this.#reasoning.text) message.reasoning_content = this.#reasoning.text;
    return [message, ...this.#toolCalls.resultMessages()];
  }

  // Sends the request, and shows the answer as it comes. A failure is shown in the answer, and kept in `problem`.
  async stream(signal) {
    let variables = {};
    try {
      variables = keyVariables(keysFor(this.request.model));
      const body = { ...this.request, stream: true, stream_options: { include_usage: true } };
      const response = await sendRequest("v1/chat/completions", body, signal);
      for await (const chunk of streamedChunks(response)) this.#addChunk(chunk);
    } catch (error) {
      if (!signal.aborted) this.problem = this.#forChat(asProblem(error));
    }
    this.#reasoning.finish();
    this.#text.finish();
    if (this.isEmpty) this.#figures.textContent = "";
    this.#showEnding();
    this.element.append(this.#createButtons(variables));
  }

  #addChunk({ choices: [choice], usage }) {
    const { reasoning, content, tool_calls: calls } = choice?.delta ?? {};
    const hadOnlyReasoning = this.#text.text === "" && this.#toolCalls.isEmpty;
    if (reasoning) {
      if (this.#details.hidden) this.#details.open = true;
      this.#details.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (hadOnlyReasoning && (content || calls)) this.#details.open = false;
    if (content) this.#text.append(content);
    for (const call of calls ?? []) this.#toolCalls.append(call);
    if (reasoning || content || calls || usage) this.#figures.textContent = this.#countToken(usage?.completion_tokens);
    this.#finishReason ??= choice?.finish_reason;
    this.#usage ??= usage;
  }

  #fullConversation(message) {
    return new Problem(message, "too-long", { label: "Start a new chat", run: this.#actions.newChat });
  }

  // A new chat helps only if there is more in the conversation than this question.
  #forChat(problem) {
    const hasHistory = this.request.messages.some((message) => message.role === "assistant");
    if (problem.kind !== "too-long" || !hasHistory) return problem;
    return this.#fullConversation("This conversation is full: the model's context holds no more.");
  }

  #cutOffProblem() {
    if (this.#usage?.completion_tokens >= this.request.max_tokens) {
      return new Problem(`Cut off at Max tokens (${this.request.max_tokens}). Raise that in Settings, and retry.`);
    }
    if (this.#usage?.total_tokens >= contextWindowOf(this.request.model)) {
      return this.#fullConversation("Cut off, because this conversation is full.");
    }
    return new Problem("Cut off at the server's limit. Ask for the rest, or start a new chat if this one is full.");
  }

  #showEnding() {
    const addNote = (problem) => this.element.append(createElement("div", "note", ...problemContent(problem)));
    if (this.problem) {
      const banner = createElement("div", "problem", ...problemContent(this.problem));
      banner.setAttribute("role", "alert");
      this.element.append(banner);
    } else if (!this.#finishReason) {
      addNote(new Problem("Stopped before the end."));
    } else if (this.#finishReason === "length") {
      addNote(this.#cutOffProblem());
    } else if (this.#finishReason === "content_filter") {
      addNote(new Problem("Cut off by the provider's content filter. Ask in other words."));
    } else if (!this.#toolCalls.isEmpty) {
      this.#toolCalls.askForResults(this.#actions.sendResults);
    } else if (this.#text.text.trim() === "") {
      addNote(new Problem("The model gave no answer. Retry, or ask in other words."));
    }
  }

  #createButtons(variables) {
    return createElement(
      "div",
      "buttons",
      this.#text.text ? createCopyButton(() => this.#text.text) : "",
      createButton("curl / Python", "quiet", () => showRequest(this.request, variables)),
      createButton("Retry", "quiet latest-only", this.#actions.retry),
    );
  }
}

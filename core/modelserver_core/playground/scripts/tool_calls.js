// The tool calls of one answer. The page runs no tool: the user types each result.

class ToolCalls {
  element = createElement("form", "tool-calls");
  #calls = [];

  get isEmpty() {
    return this.#calls.length === 0;
  }

  // Takes one entry of a chunk's `tool_calls`.
  append({ index, id, function: { name, arguments: piece } }) {
    if (!this.#calls[index]) {
      const code = createElement("code");
      const title = createElement("div", "title", "Calls ", createElement("strong", "", name));
      const card = createElement("div", "tool-call", title, createElement("pre", "", code));
      this.element.append(card);
      this.#calls[index] = { id, name, code, card, result: null };
    }
    this.#calls[index].code.append(piece ?? "");
  }

  // Adds a field for each call's result, and a button that calls `onResults`.
  askForResults(onResults) {
    for (const call of this.#calls) {
      call.result = createElement("textarea");
      call.result.rows = 1;
      call.result.required = true;
      submitOnEnter(call.result);
      call.card.append(createElement("label", "", `Result of ${call.name}`, call.result));
    }
    const submit = createElement("button", "go latest-only", this.#calls.length > 1 ? "Send results" : "Send result");
    this.element.append(submit);
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      if (submit.checkVisibility()) onResults();
    });
  }

  // Calls that were cut off have no field for a result. They are left out of the conversation.
  #completeCalls() {
    return this.#calls.filter((call) => call.result);
  }

  asFields() {
    const calls = this.#completeCalls().map(({ id, name, code }) => ({
      id,
      type: "function",
      function: { name, arguments: code.textContent },
    }));
    return calls.length > 0 ? { tool_calls: calls } : {};
  }

  // Every call needs a result, even if the user has gone on without typing one.
  resultMessages() {
    return this.#completeCalls().map(({ id, result }) => ({
      role: "tool",
      tool_call_id: id,
      content: result.value || "No result.",
    }));
  }
}

// What the three views share: a form that runs one task at a time, and can stop it.

// Tokens that arrive in one burst say nothing about the model's speed.
const MIN_SECONDS_FOR_SPEED = 0.1;

class View {
  #running = null;

  // `onSubmit(signal)` is the task that the form runs.
  constructor(id, onSubmit) {
    this.section = find(`#${id}`);
    this.form = find(".composer", this.section);
    this.input = find("textarea", this.form);
    this.status = find("output", this.form);

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.run(onSubmit);
    });
    submitOnEnter(this.input);
    // After a quick answer, the second click of a double click would submit again.
    find(".go", this.form).addEventListener("click", (event) => {
      if (event.detail > 1) event.preventDefault();
    });
    find(".stop", this.form).addEventListener("click", () => {
      this.stop();
      this.focusInput();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !this.section.hidden && !find("dialog[open]")) this.stop();
    });
  }

  // Runs `task(signal)` unless one is running, and shows what it throws.
  async run(task) {
    if (this.#running) return;
    const controller = new AbortController();
    this.#setRunning(controller);
    clearProblem();
    this.status.value = "";
    this.focusInput();
    try {
      if (!find("#model").value) await listModels();
      await task(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) showProblem(error);
      refreshModelsAfter(error);
    }
    this.#setRunning(null);
  }

  stop() {
    this.#running?.abort();
  }

  // Not on a touch screen, where the keyboard would come up and cover the answer.
  focusInput() {
    if (!matchMedia("(pointer: coarse)").matches) this.input.focus();
  }

  // Stop appears beside the submit button, not in its place, so that a double click cannot hit it.
  #setRunning(controller) {
    const isRunning = controller !== null;
    this.#running = controller;
    this.section.setAttribute("aria-busy", isRunning);
    find(".go", this.form).disabled = isRunning;
    find(".stop", this.form).hidden = !isRunning;
  }
}

function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

// Returns a function to call for each token, which returns the count, the speed and the time to first token as text.
// That function takes the true count where the server has told it.
function tokenCounter() {
  const startedAt = performance.now();
  let firstTokenAt;
  let tokens = 0;
  return (total) => {
    tokens = total ?? tokens + 1;
    firstTokenAt ??= performance.now();
    const decodeSeconds = (performance.now() - firstTokenAt) / 1000;
    const figures = [tokens === 1 ? "1 token" : `${tokens} tokens`];
    if (decodeSeconds > MIN_SECONDS_FOR_SPEED) figures.push(`${((tokens - 1) / decodeSeconds).toFixed(1)} tokens/s`);
    figures.push(`first after ${((firstTokenAt - startedAt) / 1000).toFixed(2)}\u00a0s`);
    return figures.join(" · ");
  };
}

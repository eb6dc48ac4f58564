// What the views share. Text reaches the page through textContent alone.
const find = (selector, within = document) => within.querySelector(selector);

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function report(message) {
  Object.assign(find("#problem"), { hidden: !message, textContent: message });
}

function keys() {
  return [find("#key").value.trim(), find("#model-key").value.trim()].filter(Boolean);
}

// Paths are relative, so that the page works behind a prefix too.
async function call(path, body, signal) {
  const given = keys(), headers = {};
  if (given.length) headers.authorization = `Bearer ${given.at(-1)}`;
  if (given.length > 1) headers["x-gateway-key"] = given[0];
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal });
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => null);
  if (reply.status === 401) find("#settings").open = true;
  const message = reply.status === 401 ? "A valid API key is needed: enter it under Settings." : failure?.error?.message;
  throw Object.assign(new Error(message ?? `The server answered with status ${reply.status}.`), { status: reply.status });
}

function sampling() {
  const set = [...document.querySelectorAll("#settings input[name]")].filter((input) => input.value !== "");
  return { model: find("#model").value, ...Object.fromEntries(set.map((input) => [input.name, Number(input.value)])) };
}

// Returns a function to call for each token, which takes the true count where that is known.
function speedometer(output) {
  const began = performance.now();
  let first, tokens = 0;
  return (total) => {
    tokens = total ?? tokens + 1;
    first ??= performance.now();
    const seconds = (performance.now() - first) / 1000;
    const speed = tokens > 1 && seconds > 0 ? ` · ${((tokens - 1) / seconds).toFixed(1)} tokens/s` : "";
    output.value = `${tokens} tokens${speed} · first after ${((first - began) / 1000).toFixed(2)} s`;
  };
}

const percent = (probability) => `${(100 * probability).toFixed(1)}%`;

function chart(title, entries) {
  const figure = element("figure");
  figure.append(element("figcaption", "", title));
  for (const { token, probability } of entries) {
    const bar = element("div", "bar");
    bar.style.setProperty("--share", percent(probability));
    bar.append(element("code", "", JSON.stringify(token)), element("span", "", percent(probability)));
    figure.append(bar);
  }
  return figure;
}

// Runs `work` for each submission of a view's form, one at a time, with a Stop button meanwhile.
function view(id, work) {
  const form = find(`#${id} form`), [input, output, go, stop] = ["textarea", "output", ".go", ".stop"].map((part) => find(part, form));
  let running;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    report("");
    [go.hidden, stop.hidden, output.value] = [true, false, "Waiting for the model…"];
    input.focus();
    try {
      await work(input, output, running.signal);
    } catch (error) {
      if (!running.signal.aborted) report(error.message);
    }
    if (output.value.startsWith("Waiting")) output.value = "";
    [running, go.hidden, stop.hidden] = [null, false, true];
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  stop.addEventListener("click", () => (running?.abort(), input.focus()));
  document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
}

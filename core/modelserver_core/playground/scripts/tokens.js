// The Tokens view: a continuation over /ws/generate, with each token's probability and alternatives.

// A continuation of raw text seldom ends by itself.
const DEFAULT_CONTINUATION_TOKENS = 128;
const NO_SHAPE = /^[\p{Default_Ignorable_Code_Point}\p{Control}\p{Mark}]*$/u;

let tokens = [];
let pinnedToken = null;

// Shows a token's alternatives, and makes it the one token that the Tab key stops at.
function showToken(token) {
  find('#text .token[tabindex="0"]')?.setAttribute("tabindex", "-1");
  token.tabIndex = 0;
  const caption = createElement("figcaption", "", token.title);
  const chart = createElement("figure", "chart", caption, probabilityBars(token.alternatives));
  if (token === pinnedToken) chart.append(createElement("p", "hint", "Pinned. Click the token to let go."));
  find("#alternatives").replaceChildren(chart);
}

// While a token is pinned, the pointer can cross others on its way to the chart.
function pinToken(token) {
  pinnedToken?.classList.remove("pinned");
  pinnedToken = token;
  pinnedToken?.classList.add("pinned");
}

function moveToToken(token) {
  pinToken(token);
  showToken(token);
  token.focus();
}

// The token that ends a text has none of its own. Nor have the first tokens of a character that takes several.
function visibleText(content) {
  const text = content.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return NO_SHAPE.test(text) ? `◌${text}` : text;
}

function addToken({ content, logprobs, probability }) {
  const token = createElement("span", "token", visibleText(content));
  token.tabIndex = -1;
  token.alternatives = logprobs;
  token.title = `${content ? quotedToken(content) : "No text of its own"}: ${percent(probability)}`;
  token.style.setProperty("--share", percent(probability));
  token.addEventListener("pointerenter", () => {
    if (!pinnedToken) showToken(token);
  });
  token.addEventListener("click", () => {
    pinToken(token === pinnedToken ? null : token);
    showToken(token);
  });
  tokens.push(token);
  // A line breaks before a token's space, so that the token stays in one piece.
  if (content.startsWith(" ")) find("#text").append(createElement("wbr"));
  find("#text").append(token, content.replace(/[^\n]/g, ""));
  if (tokens.length === 1) showToken(token);
}

// Calls `onMessage` for each piece of the continuation. Resolves when that is stopped, or with its finish
// reason when it is done, and else rejects.
function generate(request, signal, onMessage) {
  return new Promise((resolve, reject) => {
    const socket = new WebSocket(`${API_ROOT.replace("http", "ws")}ws/generate`, keySubprotocols(keysFor(request.model)));
    // A socket does not tell why it was refused, but a plain request does.
    const rejectAfterCheck = (problem) => checkAccess(request.model).then(() => reject(problem), reject);
    const close = () => {
      socket.onclose = null;
      socket.close();
    };
    signal.addEventListener("abort", () => {
      close();
      resolve();
    });
    socket.onclose = () =>
      rejectAfterCheck(new Problem("The WebSocket was refused. Let any proxy in front of the server pass WebSockets."));
    socket.onopen = () => {
      socket.onclose = () => reject(brokenOff());
      socket.send(JSON.stringify({ ...request, include_finish_reason: true }));
    };
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if ("content" in message) return onMessage(message);
      close();
      if (message.error) return rejectAfterCheck(serverProblem({ message: message.error }));
      return resolve(message.finish_reason);
    };
  });
}

async function continueText(signal) {
  const { input, status } = tokensView;
  tokens = [];
  pinnedToken = null;
  for (const id of ["#text", "#text-ending", "#alternatives"]) find(id).replaceChildren();
  const model = find("#model").value;
  const request = { model, prompt: input.value, max_tokens: DEFAULT_CONTINUATION_TOKENS, ...samplingFields() };
  find("#text").append(request.prompt);

  const countToken = tokenCounter();
  const finishReason = await generate(request, signal, (message) => {
    status.value = `${model} · ${countToken()}`;
    if ("probability" in message) {
      addToken(message);
    } else {
      find("#text").append(message.content);
    }
  });

  if (signal.aborted) {
    find("#text-ending").append("Stopped before the end.");
  } else if (tokens.length >= request.max_tokens) {
    find("#text-ending").append(`Cut off at Max tokens (${request.max_tokens}). Raise that in Settings for more.`);
  } else if (finishReason === "length") {
    find("#text-ending").append("Cut off, because the model's context is full or the server allows no more.");
  } else if (finishReason === "content_filter") {
    find("#text-ending").append("Cut off by the provider's content filter.");
  }
  const isUserElsewhere = document.activeElement !== input || input.value !== request.prompt;
  if (!isUserElsewhere) find('#text .token[tabindex="0"]')?.focus();
}

const tokensView = new View("tokens", continueText);

find("#text").addEventListener("keydown", (event) => {
  const index = tokens.indexOf(event.target);
  const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 }[event.key];
  if (!tokens[nextIndex]) return;
  event.preventDefault();
  moveToToken(tokens[nextIndex]);
});

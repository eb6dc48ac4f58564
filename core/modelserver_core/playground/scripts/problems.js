// Words each failure as what happened and what to do next, and shows it.

class Problem extends Error {
  // `kind` marks the few that the page acts on: "key", "invalid", "too-long" and "unknown-model".
  // `remedy` is a button to offer, as { label, run }.
  constructor(message, kind = "", remedy = null) {
    super(message);
    this.kind = kind;
    this.remedy = remedy;
  }
}

const unreachable = () =>
  new Problem("The server cannot be reached. Check that it is running and that you are online, then try again.");
const brokenOff = () => new Problem("The answer broke off. Check that the server is still running, then try again.");

function adviceFor(status, retryAfter) {
  if (status === 403) return "Choose another model, or ask whoever runs this server for access.";
  if (status === 404) return "Check the page's address, and that a proxy in front passes on every route.";
  if (status === 413) return "Send less text or smaller pictures, or start a new chat.";
  if (status === 429 || status === 503) return retryAfter ? `Try again in ${retryAfter} s.` : "Try again shortly.";
  if (status >= 400 && status < 500) return "Change the text or Settings, or choose another model.";
  return "Try again. If it keeps failing, look at the server's log.";
}

// `error` is the server's { message, code }. An error inside a stream has no status.
function serverProblem(error, status, retryAfter) {
  const message = error?.message ?? `The server answered with status ${status}.`;
  // The WebSocket's errors have no code.
  if (error?.code === "context_length_exceeded" || message.startsWith("prompt is too long")) {
    return new Problem("The text is too long for the model's context. Shorten it.", "too-long");
  }
  if (error?.code === "model_not_found") {
    return new Problem("That model is no longer offered. Choose another, and try again.", "unknown-model");
  }
  const cause = message.replace(/ Try again shortly\.$/, "").replace(/\.?$/, ".");
  return new Problem(`${cause} ${adviceFor(status, retryAfter)}`, status === 400 ? "invalid" : "");
}

// Any other error comes from a response that is not the API's, such as a proxy's login page.
function asProblem(error) {
  if (error instanceof Problem) return error;
  return new Problem(`The server's answer could not be read (${error.message}). Reload the page, and try again.`);
}

function problemContent({ message, remedy }) {
  const content = [createElement("span", "", message)];
  if (remedy) content.push(createButton(remedy.label, "", remedy.run));
  return content;
}

let shownProblem = null;

// Shows a problem above the views.
function showProblem(error) {
  const problem = asProblem(error);
  // A screen reader would read the same words out again.
  if (problem.message === shownProblem?.message) return;
  shownProblem = problem;
  find("#problem").replaceChildren(...problemContent(problem));
  find("#problem").hidden = false;
}

function clearProblem() {
  shownProblem = null;
  find("#problem").hidden = true;
}

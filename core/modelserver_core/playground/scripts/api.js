// Sends requests to the server, and turns each way in which they fail into a Problem.

// The page is at the API's root or at its /ui, and a proxy may have put a prefix before either.
const API_ROOT = location.origin + location.pathname.replace(/\/(ui)?$/, "") + "/";

function fetchFromApi(path, options) {
  return fetch(API_ROOT + path, options).catch(() => {
    throw unreachable();
  });
}

// Sends a POST, or a GET if there is no body. Returns the response if it is a success.
async function sendRequest(path, body, signal) {
  const headers = keyHeaders(keysFor(body?.model));
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { method: "GET" };
  const response = await fetchFromApi(path, { ...options, headers, signal });
  if (response.ok) return response;
  if (response.status === 401) throw await refusedKeyProblem(body?.model);
  const errorBody = await response.json().catch(() => null);
  throw serverProblem(errorBody?.error, response.status, response.headers.get("retry-after"));
}

// A 401 does not say which key was refused. The gateway's list of models needs only the API key, which tells them apart.
async function refusedKeyProblem(model) {
  if (!isGateway || !model) return apiKeyProblem();
  const isRefused = async (headers) => (await fetchFromApi("v1/models", { headers })).status === 401;
  if (await isRefused(keyHeaders(keysFor()))) return apiKeyProblem();
  return modelKeyProblem(model, await isRefused({}));
}

// Throws unless the server can be reached and the model takes the keys. Tokenizing is the cheapest request to a model.
async function checkAccess(model) {
  try {
    await sendRequest("v1/tokenize", { model, content: "" });
  } catch (problem) {
    // A 400 comes from a provider's model, which cannot tokenize, but only after the keys were accepted.
    if (problem.kind !== "invalid") throw problem;
  }
}

// Yields the JSON of each server-sent event. Throws if the stream reports an error, or ends before [DONE].
async function* streamedChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw brokenOff();
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw serverProblem(chunk.error);
      yield chunk;
    }
  }
}

async function detectGateway() {
  const response = await fetchFromApi("", { headers: { accept: "application/json" } });
  isGateway = (await response.json()).service === "modelserver-gateway";
}

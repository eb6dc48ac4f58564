// The keys. The API key opens the server that the page came from. Behind the gateway, a model may have its own too.

let isGateway = false;

// Each model has a field of its own, so that its key is never sent to another model.
const modelKeyFields = new Map();

function modelKeyField(model) {
  if (!modelKeyFields.has(model)) {
    const field = createElement("input");
    field.type = "password";
    field.autocomplete = "off";
    createElement("label", "", `Model key for ${model}`, field);
    modelKeyFields.set(model, field);
  }
  return modelKeyFields.get(model);
}

function showModelKeyFields(models) {
  if (isGateway) find("#model-keys").replaceChildren(...models.map((model) => modelKeyField(model).parentElement));
}

function readKey(field) {
  const key = field?.value.trim() ?? "";
  // A browser refuses to send such a header, and reports that as a network error.
  if (/[^ -~]/.test(key)) {
    throw settingProblem(field, "The key holds a character that is not ASCII. Paste it again in Settings.", "key");
  }
  return key;
}

// Returns the keys for a request to a model, or with no model, to the server itself. A key that is not entered is "".
function keysFor(model) {
  return { apiKey: readKey(find("#api-key")), modelKey: readKey(modelKeyFields.get(model)) };
}

function keyHeaders({ apiKey, modelKey }) {
  if (apiKey && modelKey) return { authorization: `Bearer ${modelKey}`, "x-gateway-key": apiKey };
  if (apiKey || modelKey) return { authorization: `Bearer ${apiKey || modelKey}` };
  return {};
}

// A browser cannot set a WebSocket's headers. A subprotocol may not hold the parentheses that encodeURIComponent leaves.
function keySubprotocols({ apiKey, modelKey }) {
  const keys = [...new Set([apiKey, modelKey])].filter((key) => key !== "");
  const escaped = keys.map((key) => encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29"));
  return keys.length > 0 ? ["bearer", ...escaped] : [];
}

function apiKeyProblem() {
  const message = keysFor().apiKey
    ? "The API key was refused. Correct it in Settings."
    : "This server needs an API key. Enter it in Settings.";
  return settingProblem(find("#api-key"), message, "key");
}

// A gateway that needs no key passes the API key on to the model.
function modelKeyProblem(model, gatewayNeedsKey) {
  const { apiKey, modelKey } = keysFor(model);
  let message = `${model} needs a model key. Enter it in Settings.`;
  if (apiKey && !gatewayNeedsKey) message = `The API key was refused by ${model}. Correct it in Settings.`;
  if (modelKey) message = `The model key for ${model} was refused. Correct it in Settings.`;
  return settingProblem(modelKeyField(model), message, "key");
}

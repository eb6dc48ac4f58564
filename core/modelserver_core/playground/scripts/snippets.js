// Shows a chat request as a curl command and as a Python program. Both take their keys from the environment.

const PYTHON_CONSTANTS = { true: "True", false: "False", null: "None" };

// Returns the variables that stand for the keys in use: `bearer` for Authorization, and `gateway` for x-gateway-key.
function keyVariables({ apiKey, modelKey }) {
  if (apiKey && modelKey) return { bearer: "MODELSERVER_MODEL_KEY", gateway: "MODELSERVER_API_KEY" };
  if (modelKey) return { bearer: "MODELSERVER_MODEL_KEY" };
  return apiKey ? { bearer: "MODELSERVER_API_KEY" } : {};
}

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlSnippet(request, { bearer, gateway }) {
  const lines = [`curl ${shellQuoted(`${API_ROOT}v1/chat/completions`)}`, "-H 'Content-Type: application/json'"];
  if (bearer) lines.push(`-H "Authorization: Bearer $${bearer}"`);
  if (gateway) lines.push(`-H "x-gateway-key: $${gateway}"`);
  // The shell expands nothing in a quoted here-document, and no line of JSON can end it. A picture fits in it too.
  lines.push(`--data-binary @- <<'EOF'\n${JSON.stringify(request, null, 2)}\nEOF\n`);
  return lines.join(" \\\n  ");
}

// JSON is Python but for three words. Strings are matched too, so that those words stay as they are inside them.
function pythonLiteral(value) {
  const json = JSON.stringify(value, null, 4);
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|true|false|null/g, (match) => PYTHON_CONSTANTS[match] ?? match);
}

function pythonCall(name, keywords) {
  const lines = Object.entries(keywords).map(([keyword, code]) => `    ${keyword}=${code.replaceAll("\n", "\n    ")},`);
  return [`${name}(`, ...lines, ")"].join("\n");
}

function pythonSnippet(request, { bearer, gateway }) {
  const client = { base_url: pythonLiteral(`${API_ROOT}v1`), api_key: bearer ? `os.environ["${bearer}"]` : '"none"' };
  if (gateway) client.default_headers = `{"x-gateway-key": os.environ["${gateway}"]}`;
  // OpenAI's SDK has no argument for top_k.
  const { top_k, ...fields } = request;
  if (top_k !== undefined) fields.extra_body = { top_k };
  const keywords = Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, pythonLiteral(value)]));
  return [
    ...(bearer ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = ${pythonCall("OpenAI", client)}`,
    `completion = ${pythonCall("client.chat.completions.create", keywords)}`,
    "message = completion.choices[0].message",
    request.tools ? "print(message.tool_calls or message.content)" : "print(message.content)",
    "",
  ].join("\n");
}

function showRequest(request, variables) {
  const names = [variables.gateway, variables.bearer].filter(Boolean);
  find("#snippets").replaceChildren(
    names.length > 0 ? createElement("p", "", `Keys are not copied. Set ${names.join(" and ")} first.`) : "",
    createCodeBlock(curlSnippet(request, variables), "bash", "curl"),
    createCodeBlock(pythonSnippet(request, variables), "python", "Python"),
  );
  find("#request").showModal();
}

find("#close-request").addEventListener("click", () => find("#request").close());

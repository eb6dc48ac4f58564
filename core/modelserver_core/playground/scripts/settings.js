// The Settings panel, and the fields of a request that it fills in.

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Get the current weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

function showSettings(isShown) {
  find("#settings").hidden = !isShown;
  find("#toggle-settings").setAttribute("aria-expanded", isShown);
}

// Returns a problem with one setting, and brings that setting into sight.
function settingProblem(field, message, kind = "") {
  showSettings(true);
  field.scrollIntoView({ block: "nearest" });
  return new Problem(message, kind);
}

function samplingFields() {
  const fields = {};
  for (const input of document.querySelectorAll("#settings input[name]")) {
    if (!input.validity.valid) {
      const name = input.labels[0].textContent.trim();
      throw settingProblem(input, `Correct ${name} in Settings. ${input.validationMessage}`);
    }
    if (input.value !== "") fields[input.name] = Number(input.value);
  }
  return fields;
}

function offeredTools() {
  const field = find("#tools");
  const advice = "Correct it in Settings, or use the example there.";
  let tools;
  try {
    tools = JSON.parse(field.value.trim() || "[]");
  } catch (error) {
    throw settingProblem(field, `Tools is not valid JSON: ${error.message}. ${advice}`);
  }
  if (!Array.isArray(tools) || !tools.every((tool) => tool?.type === "function")) {
    throw settingProblem(field, `Tools must be a list, and each tool must have "type": "function". ${advice}`);
  }
  return tools;
}

// Returns the body of a chat request. Throws a Problem if a setting is invalid.
function chatRequest(model, conversation) {
  const systemPrompt = find("#system").value;
  const messages = systemPrompt ? [{ role: "system", content: systemPrompt }, ...conversation] : conversation;
  const request = { model, messages, ...samplingFields() };
  if (find("#effort").value) request.reasoning_effort = find("#effort").value;
  const tools = offeredTools();
  if (tools.length > 0) request.tools = tools;
  return request;
}

find("#toggle-settings").addEventListener("click", () => showSettings(find("#settings").hidden));
find("#example-tool").addEventListener("click", () => {
  find("#tools").value = JSON.stringify([EXAMPLE_TOOL], null, 2);
});

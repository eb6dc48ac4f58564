// The two model pickers. An entry of /v1/models may lack `task`, `parent` and `context_window`.

const ROUTE_OF_TASK = { embed: "/v1/embeddings", rerank: "/v1/rerank", transcribe: "/v1/audio/transcriptions" };

let listedModels = [];

const canGenerate = (model) => (model.task ?? "generate") === "generate";
const contextWindowOf = (id) => listedModels.find((model) => model.id === id)?.context_window;

// Returns the chosen model's name, and that of the one to compare it with, if any.
function chosenModels() {
  return [find("#model").value, find("#second-model").value].filter((id) => id !== "");
}

function modelOption(model) {
  let label = model.id;
  if (model.parent) label += ` (adapter of ${model.parent})`;
  if (!canGenerate(model)) label += ` (${model.task} only)`;
  const option = new Option(label, model.id);
  option.disabled = !canGenerate(model);
  return option;
}

function fillPicker(picker, options) {
  const previous = picker.value;
  const enabled = options.filter((option) => !option.disabled);
  picker.replaceChildren(...options);
  picker.value = (enabled.find((option) => option.value === previous) ?? enabled[0])?.value ?? "";
}

function noModelProblem() {
  if (listedModels.length === 0) return new Problem("No model is offered here yet. Deploy one, and it will appear.");
  const [{ id, task }] = listedModels;
  const route = ROUTE_OF_TASK[task] ?? "the API";
  return new Problem(`No model here generates text. Call ${id} through ${route}, or serve a chat model.`);
}

// Fills the pickers from the server's list. Throws if that has no model to chat with.
async function listModels() {
  const response = await sendRequest("v1/models");
  listedModels = (await response.json()).data;
  // A proxy may not pass on the API's root, and then the page does without model keys.
  await detectGateway().catch(() => {});
  fillPicker(find("#model"), listedModels.map(modelOption));
  fillPicker(find("#second-model"), [new Option("Compare with…", ""), ...listedModels.map(modelOption)]);
  find("#second-model").hidden = listedModels.filter(canGenerate).length < 2;
  showModelKeyFields(chosenModels());
  if (!listedModels.some(canGenerate)) throw noModelProblem();
}

// Lists the models again if a problem shows that the list is out of date.
function refreshModelsAfter(problem) {
  if (problem.kind === "unknown-model") listModels().catch(showProblem);
}

find("#pickers").addEventListener("change", () => showModelKeyFields(chosenModels()));

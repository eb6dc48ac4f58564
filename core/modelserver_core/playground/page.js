// The page around the views: the tabs, the list of models, and start-up.

const MODEL_LIST_RETRY_MILLISECONDS = 2000;

const tabs = [...document.querySelectorAll("[role=tab]")];

function selectTab(selected) {
  for (const tab of tabs) {
    const isSelected = tab === selected;
    tab.setAttribute("aria-selected", isSelected);
    tab.tabIndex = isSelected ? 0 : -1;
    find(`#${tab.getAttribute("aria-controls")}`).hidden = !isSelected;
  }
  selected.focus();
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => selectTab(tab));
  tab.addEventListener("keydown", (event) => {
    if (event.key === "ArrowLeft") selectTab(tabs.at(index - 1));
    if (event.key === "ArrowRight") selectTab(tabs[(index + 1) % tabs.length]);
  });
});

const labelOf = ({ id, parent }) => (parent ? `${id} (adapter of ${parent})` : id);

let retryTimer;

// Fills the model picker, and tries again until the server answers or asks for a key.
async function listModels() {
  clearTimeout(retryTimer);
  try {
    const picker = find("#model");
    const selectedId = picker.value;
    const response = await sendRequest("v1/models");
    const { data: models } = await response.json();
    picker.replaceChildren(...models.map((model) => new Option(labelOf(model), model.id, false, model.id === selectedId)));
    showError(models.length > 0 ? "" : "No model is offered here yet.");
  } catch (error) {
    showError(error.message);
    if (error.status !== 401) retryTimer = setTimeout(listModels, MODEL_LIST_RETRY_MILLISECONDS);
  }
}

// Only behind the gateway can a request need two keys.
async function showSecondKeyBehindGateway() {
  try {
    const response = await fetch("./", { headers: { accept: "application/json" } });
    const { service } = await response.json();
    find("#second-key").hidden = service !== "modelserver-gateway";
  } catch {
    // listModels already reports a server that cannot be reached.
  }
}

find("#settings").open = matchMedia("(min-width: 46rem)").matches;
find("#key").addEventListener("change", listModels);
showSecondKeyBehindGateway();
listModels();

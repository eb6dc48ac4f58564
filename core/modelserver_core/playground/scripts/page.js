// The page around the views: the tabs, trying out a key as it is entered, and start-up.

const MODEL_LIST_RETRY_MILLISECONDS = 2000;

const tabs = [...document.querySelectorAll("[role=tab]")];

function selectTab(selected) {
  for (const tab of tabs) {
    const isSelected = tab === selected;
    tab.setAttribute("aria-selected", isSelected);
    tab.tabIndex = isSelected ? 0 : -1;
    find(`#${tab.getAttribute("aria-controls")}`).hidden = !isSelected;
  }
  // A problem belongs to the view in which it came up, unless it leaves the whole page without a model.
  if (find("#model").value) clearProblem();
  selected.focus();
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => selectTab(tab));
  tab.addEventListener("keydown", (event) => {
    if (event.key === "ArrowLeft") selectTab(tabs.at(index - 1));
    if (event.key === "ArrowRight") selectTab(tabs[(index + 1) % tabs.length]);
  });
});

let latestKeyCheck = 0;

async function checkKeys() {
  const check = ++latestKeyCheck;
  find("#key-status").textContent = "Checking…";
  let problem = null;
  try {
    await listModels();
    await Promise.all(chosenModels().map(checkAccess));
  } catch (error) {
    problem = error;
  }
  if (check !== latestKeyCheck) return;
  find("#key-status").textContent = problem ? "" : "Access granted.";
  if (problem) {
    showProblem(problem);
  } else if (shownProblem?.kind === "key") {
    clearProblem();
  }
}

// Tries again until there is a model, since the server may still be starting. Only the user can supply a key.
async function waitForModels(lastProblem) {
  try {
    await listModels();
    if (shownProblem?.message === lastProblem?.message) clearProblem();
  } catch (error) {
    const problem = asProblem(error);
    showProblem(problem);
    if (problem.kind !== "key") setTimeout(waitForModels, MODEL_LIST_RETRY_MILLISECONDS, problem);
  }
}

find("#keys").addEventListener("change", checkKeys);
find("#pickers").addEventListener("change", () => {
  find("#key-status").replaceChildren();
  clearProblem();
});
showSettings(matchMedia("(min-width: 64rem)").matches);
waitForModels();

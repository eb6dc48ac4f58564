const tabs = [...document.querySelectorAll("[role=tab]")];

function show(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    find(`#${tab.getAttribute("aria-controls")}`).hidden = tab !== chosen;
  }
  chosen.focus();
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => show(tab));
  tab.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: tabs.length - 1, ArrowRight: 1 }[event.key];
    if (step) show(tabs[(index + step) % tabs.length]);
  });
});

let retry;
async function listModels() {
  clearTimeout(retry);
  try {
    const picker = find("#model"), chosen = picker.value, { data } = await (await call("v1/models")).json();
    picker.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    report(data.length ? "" : "No model is offered here yet.");
  } catch (error) {
    report(error.message);
    if (error.status !== 401) retry = setTimeout(listModels, 2000);
  }
}

find("#settings").open = matchMedia("(min-width: 46rem)").matches;
find("#key").addEventListener("change", listModels);
fetch("./", { headers: { accept: "application/json" } })
  .then((reply) => reply.json())
  .then(({ service }) => (find("#second-key").hidden = service !== "modelserver-gateway"), () => {});
listModels();

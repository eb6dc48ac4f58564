// The Context view: the next token's probabilities when the model sees only the end of a text.

const EXCERPT_CHARACTERS = 120;

// A long text keeps both its ends, since where a slice starts matters as much as where it stops.
function excerpt(text) {
  const characters = [...text];
  if (characters.length <= 2 * EXCERPT_CHARACTERS) return text;
  return `${characters.slice(0, EXCERPT_CHARACTERS).join("")} […] ${characters.slice(-EXCERPT_CHARACTERS).join("")}`;
}

function sliceChart(prompt, { slice_factor: share, prompt_slice: seen, logprobs }) {
  const title = share === 1 ? "The whole text" : `The last ${100 * share}%`;
  // A tokenizer may not give back the very text that it was given.
  const unseen = prompt.endsWith(seen) ? prompt.slice(0, prompt.length - seen.length) : "";
  const quote = createElement("blockquote", "", createElement("del", "", excerpt(unseen)));
  quote.append(createElement("mark", "", excerpt(seen)));
  return createElement("figure", "chart", createElement("figcaption", "", title), quote, probabilityBars(logprobs));
}

const contextView = new View("context", async (signal) => {
  find("#slices").replaceChildren();
  const request = { model: find("#model").value, prompt: contextView.input.value, n_probs: 10 };
  const response = await sendRequest("v1/probe_context_slices", request, signal);
  const slices = await response.json();
  find("#slices").append(...slices.map((slice) => sliceChart(request.prompt, slice)));
  contextView.status.value = request.model;
});

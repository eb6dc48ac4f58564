view("context", async (input, output, signal) => {
  const body = { model: find("#model").value, prompt: input.value, n_probs: 10 };
  const slices = await (await call("v1/probe_context_slices", body, signal)).json();
  const figures = slices.map(({ slice_factor: factor, prompt_slice: text, logprobs }) => {
    const figure = chart(factor === 1 ? "The whole text" : `The last ${100 * factor}%`, logprobs);
    figure.firstChild.after(element("blockquote", "", text));
    return figure;
  });
  find("#slices").replaceChildren(...figures);
  for (const quote of document.querySelectorAll("#slices blockquote")) quote.scrollTop = quote.scrollHeight;
});

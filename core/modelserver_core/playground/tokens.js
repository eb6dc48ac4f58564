function choose(token) {
  find('#text .token[tabindex="0"]')?.setAttribute("tabindex", "-1");
  token.tabIndex = 0;
  find("#alternatives").replaceChildren(chart(token.title, token.alternatives));
}

function tokenOf({ content, logprobs, probability }) {
  const token = element("span", "token", content);
  Object.assign(token, { tabIndex: -1, alternatives: logprobs, title: `${JSON.stringify(content)}: ${percent(probability)}` });
  token.style.setProperty("--share", percent(probability));
  for (const name of ["focus", "pointerenter"]) token.addEventListener(name, () => choose(token));
  return token;
}

view("tokens", (input, output, signal) => new Promise((resolve, reject) => {
  const text = find("#text"), tick = speedometer(output), address = new URL("ws/generate", location.href);
  address.protocol = address.protocol.replace("http", "ws");
  // A subprotocol may hold fewer characters than encodeURIComponent leaves.
  const escaped = keys().map((key) => encodeURIComponent(key).replace(/[()]/g, (mark) => (mark === "(" ? "%28" : "%29")));
  const socket = new WebSocket(address, escaped.length ? ["bearer", ...new Set(escaped)] : []);
  text.replaceChildren(input.value);
  find("#alternatives").replaceChildren();
  signal.addEventListener("abort", () => (socket.close(), resolve()));
  socket.onopen = () => socket.send(JSON.stringify({ ...sampling(), prompt: input.value }));
  socket.onclose = () => reject(new Error("The connection was closed. If the model needs a key, enter it under Settings."));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if ("content" in message) {
      tick();
      text.append("probability" in message ? tokenOf(message) : message.content);
      if (text.children.length === 1) choose(text.firstElementChild);
    } else {
      message.error ? reject(new Error(message.error)) : resolve();
      socket.close();
    }
  };
}));

find("#text").addEventListener("keydown", (event) => {
  const neighbour = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
  event.target[neighbour]?.focus();
});

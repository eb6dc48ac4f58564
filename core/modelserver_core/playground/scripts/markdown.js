// Renders a model's Markdown. markdown-it parses it, and the elements are built here from its tokens, never from HTML.

// An unfinished block is drawn again once it has grown by this share, which keeps a long one's total cost linear.
const REDRAW_GROWTH = 1 / 200;

const markdownParser = markdownit({ html: false, linkify: true, breaks: true });
// Or a file name such as main.py would become a link.
markdownParser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });

function createLink(address) {
  if (!/^https?:\/\//i.test(address)) return createElement("span");
  const link = createElement("a");
  link.href = address;
  link.title = address;
  link.target = "_blank";
  link.rel = "noopener noreferrer";
  return link;
}

// Returns the element for a token that opens one. Its tag comes from the parser's rules, not from the text.
function openedElement(token) {
  if (token.type === "link_open") return createLink(token.attrGet("href"));
  // The paragraphs of a tight list are hidden.
  const element = createElement(token.hidden ? "span" : token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (token.attrGet("style") !== null) element.style.textAlign = token.attrGet("style").replace("text-align:", "");
  return element;
}

function leafNode(token) {
  switch (token.type) {
    case "inline":
      return renderTokens(token.children);
    case "fence":
    case "code_block":
      return createCodeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return createElement("code", "", token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return createElement(token.tag);
    case "image": {
      // Loading it would tell its host whatever the model has put in the address.
      const link = createLink(token.attrGet("src"));
      link.append(`Image: ${token.content || token.attrGet("src")}`);
      return link;
    }
    default:
      return token.content;
  }
}

function renderTokens(tokens) {
  const fragment = document.createDocumentFragment();
  let parent = fragment;
  for (const token of tokens) {
    if (token.nesting === 1) {
      parent = parent.appendChild(openedElement(token));
    } else if (token.nesting === -1) {
      parent = parent.parentNode;
    } else {
      parent.append(leafNode(token));
    }
  }
  return fragment;
}

// Markdown that arrives in pieces. Finished blocks are drawn once, and only the text after them is parsed again.
class StreamedMarkdown {
  element = createElement("div", "markdown");
  text = "";
  #tail = "";
  #tailNodes = [];
  #undrawnCharacters = 0;
  #frame = null;

  append(piece) {
    this.text += piece;
    // The parser would count a carriage return as a line of its own.
    this.#tail += piece.replaceAll("\r", "");
    this.#undrawnCharacters += piece.length;
    this.#frame ??= requestAnimationFrame(() => this.drawIfGrown());
  }

  drawIfGrown() {
    this.#frame = null;
    if (this.#undrawnCharacters > this.#tail.length * REDRAW_GROWTH) this.#drawTail();
  }

  finish() {
    this.#drawTail();
    // A link may be defined far from its use, so that only the whole text has both.
    const found = {};
    const tokens = markdownParser.parse(this.text, found);
    if (found.references) this.element.replaceChildren(renderTokens(tokens));
  }

  #drawTail() {
    const lines = this.#tail.split("\n");
    const tokens = markdownParser.parse(this.#tail, {});
    // A block on the last line may yet turn out to continue the one before it, as "2" does once it is "2. Stir".
    const startsOnWholeLine = (token) => token.level === 0 && token.map && token.map[0] < lines.length - 1;
    const firstUnfinished = Math.max(0, tokens.findLastIndex(startsOnWholeLine));
    const unfinished = renderTokens(tokens.slice(firstUnfinished));

    for (const node of this.#tailNodes) node.remove();
    this.#tailNodes = [...unfinished.childNodes];
    this.element.append(renderTokens(tokens.slice(0, firstUnfinished)), unfinished);
    if (firstUnfinished > 0) this.#tail = lines.slice(tokens[firstUnfinished].map[0]).join("\n");
    this.#undrawnCharacters = 0;
  }
}

// Blocks of code, coloured by highlight.js.

const ESCAPED_CHARACTERS = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };
// Some of the library's grammars are slow on long input, such as a request that holds a picture.
const MAX_HIGHLIGHTED_CHARACTERS = 20_000;

// The library returns HTML of spans and escaped text. It is rebuilt here, since the page parses no string as HTML.
function appendHighlighted(parent, html) {
  let current = parent;
  for (const [part, className] of html.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (className !== undefined) {
      current = current.appendChild(createElement("span", className));
    } else if (part === "</span>") {
      current = current.parentElement;
    } else {
      current.append(part.replace(/&[^;]+;/g, (escaped) => ESCAPED_CHARACTERS[escaped]));
    }
  }
}

function createCodeBlock(text, language, title = language) {
  const code = createElement("code");
  if (hljs.getLanguage(language) && text.length <= MAX_HIGHLIGHTED_CHARACTERS) {
    appendHighlighted(code, hljs.highlight(text, { language }).value);
  } else {
    code.append(text);
  }
  const caption = createElement("figcaption", "", createElement("span", "", title), createCopyButton(() => text));
  return createElement("figure", "code", caption, createElement("pre", "", code));
}

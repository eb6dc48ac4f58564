// Bar charts of tokens and their probabilities.

const percent = (probability) => `${(100 * probability).toFixed(1)}%`;

// Quotes show a token's spaces, and escapes show what else has no shape.
function quotedToken(text) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return JSON.stringify(text).replace(/\p{Default_Ignorable_Code_Point}/gu, escape);
}

function probabilityBars(entries) {
  const bars = entries.map(({ token, probability }) => {
    const bar = createElement("div", "bar", createElement("code", "", quotedToken(token)));
    bar.append(createElement("span", "", percent(probability)));
    bar.style.setProperty("--share", percent(probability));
    return bar;
  });
  return createElement("div", "bars", ...bars);
}

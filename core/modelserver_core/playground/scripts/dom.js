// Finds and builds elements. Strings reach the page only as text nodes, so a model cannot inject markup.

const find = (selector, within = document) => within.querySelector(selector);

// Each child is an element or a string.
function createElement(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function createButton(label, className, onClick) {
  const button = createElement("button", className, label);
  button.type = "button";
  button.addEventListener("click", onClick);
  return button;
}

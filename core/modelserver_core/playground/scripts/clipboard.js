// Copy buttons.

const COPIED_MILLISECONDS = 1500;

// Works where the Clipboard API is missing, as it is on plain HTTP to any host but localhost.
function copyBySelecting(text, button) {
  const field = createElement("textarea", "offscreen");
  field.value = text;
  field.readOnly = true;
  // Beside the button, since nothing outside an open dialog can be selected.
  button.after(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  return isCopied;
}

async function copyText(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelecting(text, button);
  }
}

function createCopyButton(getText) {
  const button = createButton("Copy", "quiet", async () => {
    if (await copyText(getText(), button)) {
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
    } else {
      button.textContent = "Not allowed: select the text to copy it";
    }
  });
  return button;
}

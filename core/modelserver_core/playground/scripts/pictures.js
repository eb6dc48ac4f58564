// The pictures for the next chat message: chosen, pasted or dropped.

function createPicture(url) {
  const picture = createElement("img", "picture");
  picture.src = url;
  picture.alt = "An attached picture";
  return picture;
}

function attachPicture(url) {
  const button = createButton(createPicture(url), "", () => button.remove());
  button.title = "Remove this picture";
  find("#attached").append(button);
}

// Returns the data URLs of the attached pictures, which are then no longer attached.
function takePictures() {
  const urls = [...find("#attached").querySelectorAll("img")].map((picture) => picture.src);
  find("#attached").replaceChildren();
  return urls;
}

function attachFiles(files) {
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      showProblem(new Problem(`${file.name} is not a picture. Choose a PNG, JPEG, WebP or GIF file.`));
      continue;
    }
    const reader = new FileReader();
    reader.addEventListener("load", () => attachPicture(reader.result));
    reader.addEventListener("error", () => showProblem(new Problem(`${file.name} cannot be read. Choose it again.`)));
    reader.readAsDataURL(file);
  }
}

find("#attach").addEventListener("click", () => find("#picture-files").click());
find("#picture-files").addEventListener("change", (event) => {
  attachFiles(event.target.files);
  event.target.value = "";
});
find("#chat").addEventListener("paste", (event) => attachFiles(event.clipboardData.files));
find("#chat").addEventListener("dragover", (event) => event.preventDefault());
find("#chat").addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length > 0) event.preventDefault();
  attachFiles(event.dataTransfer.files);
});

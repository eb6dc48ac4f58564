// The Chat view. An exchange is a question, and a column of answers for each model that was asked.
// A column has several answers if the model called tools.

// A reader who is within this many pixels of the end is kept at the end as the answer grows.
const FOLLOW_PIXELS = 40;

let exchanges = [];
let isFollowing = true;

// Returns the conversation as the model on one side sees it: with that side's answers, and not the other's.
function conversationOf(side) {
  return exchanges.flatMap((exchange) => {
    const column = exchange.columns[side] ?? exchange.columns[0];
    const replies = column.answers.flatMap((answer) => answer.messages());
    const isUnanswered = replies.length === 0 && exchange !== exchanges.at(-1);
    return isUnanswered ? [] : [exchange.question, ...replies];
  });
}

async function streamAnswer(column, request, signal) {
  const answer = new Answer(request, {
    retry: () => chat.run((signal) => retry(column, signal)),
    sendResults: () => chat.run((signal) => sendResults(column, signal)),
    newChat,
  });
  column.answers.push(answer);
  column.element.append(answer.element);
  isFollowing = true;
  await answer.stream(signal);
  if (answer.problem) refreshModelsAfter(answer.problem);
  return answer;
}

function sendResults(column, signal) {
  const { model } = column.answers.at(-1).request;
  return streamAnswer(column, chatRequest(model, conversationOf(column.side)), signal);
}

// Replaces a column's last answer, with the model and the settings that are chosen now.
function retry(column, signal) {
  const { model, messages } = column.answers.at(-1).request;
  const conversation = messages.filter((message) => message.role !== "system");
  const request = chatRequest(chosenModels()[column.side] ?? model, conversation);
  column.answers.pop().element.remove();
  return streamAnswer(column, request, signal);
}

function userMessage(text, pictures) {
  if (pictures.length === 0) return { role: "user", content: text };
  const pictureParts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...pictureParts, { type: "text", text }] };
}

function addExchange(text, pictures, columnCount) {
  const columns = Array.from({ length: columnCount }, (_, side) => ({
    side,
    answers: [],
    element: createElement("div", "column"),
  }));
  const element = createElement(
    "div",
    "exchange",
    createElement("div", "question", ...pictures.map(createPicture), text),
    createElement("div", "columns", ...columns.map((column) => column.element)),
  );
  const exchange = { question: userMessage(text, pictures), columns, element };
  exchanges.push(exchange);
  find("#exchanges").append(element);
  return exchange;
}

// Puts the last question back into the input, to be sent again.
function takeBackQuestion(text, pictures) {
  exchanges.pop().element.remove();
  chat.input.value = text;
  pictures.forEach(attachPicture);
}

async function ask(signal) {
  const text = chat.input.value;
  const pictures = takePictures();
  const models = chosenModels();
  const exchange = addExchange(text, pictures, models.length);
  chat.input.value = "";

  let requests;
  try {
    requests = models.map((model, side) => chatRequest(model, conversationOf(side)));
  } catch (invalidSetting) {
    takeBackQuestion(text, pictures);
    throw invalidSetting;
  }
  const streams = exchange.columns.map((column) => streamAnswer(column, requests[column.side], signal));
  const answers = await Promise.all(streams);

  const haveAllFailed = answers.every((answer) => answer.problem && answer.isEmpty);
  // The user may have started a new chat, or the next question, meanwhile.
  if (haveAllFailed && exchange.element.isConnected && chat.input.value === "") {
    takeBackQuestion(text, pictures);
    throw answers[0].problem;
  }
}

function newChat() {
  chat.stop();
  exchanges = [];
  find("#exchanges").replaceChildren();
  clearProblem();
  chat.input.focus();
}

// Keeps the end of the conversation in sight, until the reader scrolls up.
function followTheEnd(log) {
  let lastTop = 0;
  log.addEventListener("scroll", () => {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
    if (isAtEnd || log.scrollTop < lastTop) isFollowing = isAtEnd;
    lastTop = log.scrollTop;
  });
  // What the reader unfolds should stay where it is.
  log.addEventListener("click", (event) => {
    if (event.target.matches("summary")) isFollowing = false;
  });
  const observer = new ResizeObserver(() => {
    if (isFollowing) log.scrollTop = log.scrollHeight;
  });
  observer.observe(log);
  observer.observe(find("#exchanges"));
}

const chat = new View("chat", ask);
followTheEnd(find("#chat .output"));
find("#new-chat").addEventListener("click", newChat);

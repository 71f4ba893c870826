// The chat view: the open conversation, the list of the others, and the box to write in.

import { attachedImages, offerImages, setAttachedImages } from "./attachments.js";
import { button, byId, element, say } from "./dom.js";
import { inputView, partsOf, ReplyView } from "./message.js";
import { generate, newReply } from "./reply.js";
import * as store from "./store.js";

const OPEN_ID = "ebbtide.conversation";
const LAST_MODEL = "ebbtide.model";
const SAVE_MILLISECONDS = 1000; // while a reply streams
const LEAST_DRAW_MILLISECONDS = 40;
const AT_BOTTOM_PIXELS = 48;

const prompt = byId("prompt");
const picker = byId("model");
const scroller = byId("scroller");

let conversation = emptyConversation();
let models = []; // the cards of those that can chat
let running = null; // {controller, ended} while a reply streams
let shownTitles = "";

function emptyConversation() {
  return { id: store.newId(), messages: [], updated: 0 };
}

export async function startChat() {
  const id = sessionStorage.getItem(OPEN_ID) ?? localStorage.getItem(OPEN_ID);
  await open(id && (await stored(store.loadConversation(id))));
}

export function setModels(cards) {
  const able = cards.filter((card) => card.tasks.includes("generate"));
  const isSame = JSON.stringify(able.map(({ id }) => id)) === JSON.stringify(models.map(({ id }) => id));
  models = able;
  if (!isSame || !picker.length) showModels();
  offerImages(takesImages());
}

function takesImages() {
  return Boolean(models.find(({ id }) => id === picker.value)?.modalities.includes("image"));
}

function showModels() {
  const wanted = [conversation.model, picker.value, localStorage.getItem(LAST_MODEL)];
  picker.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  if (!models.length) picker.append(new Option("No chat model is served", ""));
  const usable = wanted.find((name) => models.some(({ id }) => id === name));
  picker.value = usable ?? (models.find(({ loaded }) => loaded) ?? models[0])?.id ?? "";
  offerImages(takesImages());
}

/** The chat goes on when the browser's storage is full or switched off, but says so. */
async function stored(operation) {
  try {
    return await operation;
  } catch (error) {
    say(byId("unsaved"), `Conversations cannot be kept in this browser: ${error.message}`);
  }
}

function rememberOpen() {
  for (const storage of [sessionStorage, localStorage]) storage.setItem(OPEN_ID, conversation.id);
}

async function save() {
  await stored(store.saveConversation(conversation));
  rememberOpen();
}

/** Shows what other tabs have stored meanwhile. */
async function catchUp() {
  const latest = await stored(store.loadConversation(conversation.id));
  const isNewer = latest?.id === conversation.id && latest.updated > conversation.updated;
  await (isNewer && !running ? open(latest) : showTitles());
}

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

async function open(chosen) {
  await stop();
  conversation = chosen || emptyConversation();
  rememberOpen();
  showHistory(false);
  if (models.length) showModels();
  showMessages();
  scroller.scrollTop = scroller.scrollHeight;
  await showTitles();
}

async function showTitles() {
  const titles = (await stored(store.listTitles())) ?? [];
  // Buttons that are replaced lose the focus, and a click that has begun on one.
  const wanted = JSON.stringify([conversation.id, titles.map(({ id, title }) => [id, title])]);
  if (wanted === shownTitles) return;
  shownTitles = wanted;
  const items = titles.map(({ id, title }) => {
    const choose = async () => {
      await stop();
      await open(await stored(store.loadConversation(id)));
      prompt.focus();
    };
    const remove = async () => {
      if (!confirm(`Delete "${title}"?`)) return;
      if (id === conversation.id) await open(null);
      await stored(store.deleteConversation(id));
      await showTitles();
      byId("new-chat").focus();
    };
    return element(
      "li",
      {},
      button(title, choose, { ariaCurrent: id === conversation.id, title }),
      button("×", remove, { ariaLabel: `Delete ${title}` }),
    );
  });
  byId("conversations").replaceChildren(...items);
}

function showHistory(isShown) {
  byId("show-history").ariaExpanded = isShown;
  byId("chat").classList.toggle("with-history", isShown);
}

/** Returns the view of the last message, if that is a reply. */
function showMessages() {
  const { messages } = conversation;
  const lastOfUser = messages.findLast(({ role }) => role === "user");
  let view = null;
  const nodes = messages.map((message) => {
    if (message.role !== "assistant") {
      return inputView(message, message === lastOfUser && !running && (() => edit(message)));
    }
    view = new ReplyView(message);
    if (message !== messages.at(-1)) view.showEnded(null);
    else if (running) view.showStreaming();
    else view.showEnded({ onRetry: retry, onResults: answer });
    return view.node;
  });
  byId("messages").replaceChildren(...nodes);
  return view;
}

function keepingToBottom(change) {
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (below < AT_BOTTOM_PIXELS) scroller.scrollTop = scroller.scrollHeight;
}

/** Adds these messages to the conversation, and streams the model's reply to them. */
function answer(added) {
  if (running) return;
  if (!picker.value) return say(byId("notice"), "There is no model to ask.");
  running = { controller: new AbortController() };
  running.ended = streamReply(added, running.controller.signal);
}

async function streamReply(added, signal) {
  const earlier = [...conversation.messages, ...added];
  const reply = newReply(picker.value);
  Object.assign(conversation, { model: picker.value, messages: [...earlier, reply] });
  say(byId("notice"), "");
  showRunning();
  const view = showMessages();
  scroller.scrollTop = scroller.scrollHeight;
  await save();
  showTitles();

  let timer = null;
  let pause = LEAST_DRAW_MILLISECONDS;
  const draw = () => {
    const start = performance.now();
    keepingToBottom(() => view.showStreaming());
    // All of the reply is parsed each time, so a long one is drawn less often.
    pause = Math.max(LEAST_DRAW_MILLISECONDS, 5 * (performance.now() - start));
    timer = null;
  };
  const saving = setInterval(save, SAVE_MILLISECONDS);
  await generate(earlier, reply, signal, () => (timer ??= setTimeout(draw, pause)));
  clearTimeout(timer);
  clearInterval(saving);
  await save();

  running = null;
  showRunning();
  keepingToBottom(showMessages);
  byId("announcer").textContent = reply.content;
}

function showRunning() {
  const losesFocus = document.activeElement.closest("#send, #stop, #messages");
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (losesFocus) byId(running ? "stop" : "send").focus();
}

function retry() {
  if (picker.value) conversation.messages.pop();
  answer([]);
}

/** Takes the user's last message back into the box. The stored copy changes when it is sent. */
function edit(message) {
  const { text, images } = partsOf(message);
  conversation.messages.splice(conversation.messages.indexOf(message));
  prompt.value = text;
  setAttachedImages(images);
  showMessages();
  prompt.focus();
}

function submit() {
  const text = prompt.value;
  const images = attachedImages().map((url) => ({ type: "image_url", image_url: { url } }));
  if (running || !(text.trim() || images.length)) return;
  const content = images.length ? [...images, { type: "text", text }] : text;
  answer([{ role: "user", content }]);
  if (running) {
    prompt.value = "";
    setAttachedImages([]);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  submit();
};
prompt.onkeydown = (event) => {
  // A phone has no Shift-Enter, so there Enter makes a new line.
  const sends = !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
  if (event.key === "Enter" && sends) {
    event.preventDefault();
    submit();
  }
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) stop();
});
addEventListener("focus", catchUp);
picker.onchange = () => {
  conversation.model = picker.value;
  localStorage.setItem(LAST_MODEL, picker.value);
  offerImages(takesImages());
};
byId("stop").onclick = stop;
byId("new-chat").onclick = async () => {
  await open(null);
  prompt.focus();
};
byId("show-history").onclick = ({ target }) => showHistory(target.ariaExpanded !== "true");

// The dialog of sampling settings, and what they add to a request.

import { byId } from "./dom.js";

const STORED_AS = "ebbtide.settings";
const dialog = byId("settings");
const form = dialog.querySelector("form");

const saved = () => JSON.parse(localStorage.getItem(STORED_AS) ?? "{}");

export function requestFor(model, messages) {
  const { system, thinking, tools, ...numbers } = saved();
  const body = { model, messages };
  if (system) body.messages = [{ role: "system", content: system }, ...messages];
  if (thinking) body.chat_template_kwargs = { enable_thinking: thinking === "true" };
  if (tools?.trim()) body.tools = JSON.parse(tools);
  for (const [name, value] of Object.entries(numbers)) {
    if (value !== "") body[name] = Number(value);
  }
  return body;
}

function faultOfTools(text) {
  try {
    return !text.trim() || Array.isArray(JSON.parse(text)) ? "" : "Give a list, in [brackets].";
  } catch (error) {
    return `This is not JSON: ${error.message}`;
  }
}

const { tools } = form.elements;
tools.oninput = () => tools.setCustomValidity(faultOfTools(tools.value));
form.onreset = () => tools.setCustomValidity("");
form.onsubmit = () => {
  localStorage.setItem(STORED_AS, JSON.stringify(Object.fromEntries(new FormData(form))));
};
byId("show-settings").onclick = () => {
  form.reset();
  for (const [name, value] of Object.entries(saved())) form.elements[name].value = value;
  dialog.showModal();
};

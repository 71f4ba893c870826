// Keeps the API key, for this tab or for good, and asks the user for it.

import { byId } from "./dom.js";

const STORED_AS = "ebbtide.key";
const dialog = byId("key");
const fields = dialog.querySelector("form").elements;
let asking = null;

export const currentKey = () =>
  sessionStorage.getItem(STORED_AS) ?? localStorage.getItem(STORED_AS) ?? "";

/** Resolves to whether the user gave one. Calls that overlap share the dialog. */
export function askForKey(reason) {
  byId("change-key").hidden = false;
  asking ??= new Promise((resolve) => {
    byId("key-reason").textContent = reason;
    fields.remember.checked = localStorage.getItem(STORED_AS) !== null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "use";
      if (isGiven) keep(fields.key.value.trim(), fields.remember.checked);
      fields.key.value = "";
      asking = null;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return asking;
}

function keep(key, remember) {
  sessionStorage.removeItem(STORED_AS);
  localStorage.removeItem(STORED_AS);
  if (key) (remember ? localStorage : sessionStorage).setItem(STORED_AS, key);
}

byId("cancel-key").onclick = () => dialog.close();
byId("change-key").hidden = !currentKey();

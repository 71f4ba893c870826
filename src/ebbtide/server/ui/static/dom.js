// Makes elements and formats numbers. A string child is always text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** Shows the text in a line of the page, or hides that line if the text is empty. */
export function say(line, text) {
  line.textContent = text;
  line.hidden = !text;
}

export function copyButton(getText) {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(getText());
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  copy.hidden = !navigator.clipboard; // browsers offer it only on HTTPS and localhost
  return copy;
}

export const formatCount = (count) => Math.round(count).toLocaleString("en");

export function formatBytes(bytes) {
  return bytes >= 2 ** 30
    ? `${(bytes / 2 ** 30).toFixed(2)} GiB`
    : `${formatCount(bytes / 2 ** 20)} MiB`;
}

export function formatSeconds(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${formatCount(seconds * 1000)} ms`;
}

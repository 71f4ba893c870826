// Calls the server. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, currentKey } from "./key.js";

const LOST = "The server does not answer. It may have stopped, or the network is down.";
const CUT = "The connection was lost before the reply had ended.";

/** With `asks`, a refused key is asked for again until it works or the user gives up. */
export async function request(path, { body, signal, asks = true } = {}) {
  for (;;) {
    const key = currentKey();
    const response = await send(path, key, body, signal);
    if (response.ok) return response;
    const error = await errorOf(response);
    const needsAdmin = error.code === "admin_key_required";
    if (!asks || !(response.status === 401 || needsAdmin)) throw error;
    let reason = key ? "The server refused that key." : "This server needs an API key.";
    if (needsAdmin) reason = "This needs an administrator's key.";
    if (!(await askForKey(reason))) throw new Error(reason);
  }
}

export const requestJson = async (path, options) => (await request(path, options)).json();

/** Yields the chunks of a streamed reply. It throws unless the stream comes to its proper end. */
export async function* streamChunks(path, body, signal) {
  const response = await request(path, { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT);
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function send(path, key, body, signal) {
  const headers = {};
  // A header is bytes, and the server reads a key as UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  try {
    return await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  } catch {
    throw new Error(LOST);
  }
}

async function errorOf(response) {
  // A proxy's own errors are not JSON.
  const detail = (await response.json().catch(() => null))?.error;
  const message = detail?.message ?? `The server answered with status ${response.status}.`;
  return Object.assign(new Error(message), { code: detail?.code });
}

// Conversations, in this browser's IndexedDB, where there is room for images.
//
// Version 1. "titles" has {id, title, updated} for the list, and "conversations" has
// {id, model, messages, updated}. A message is as the API takes it, and a reply has `details` too.

const VERSION = 1;
const STORES = ["titles", "conversations"];
const TITLE_CHARACTERS = 80;

let database = null;

export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

function opened() {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("ebbtide", VERSION);
    opening.onupgradeneeded = () => {
      for (const name of STORES) opening.result.createObjectStore(name, { keyPath: "id" });
    };
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  return database;
}

/** `work` gets the two stores, and may return a request whose result is wanted. */
async function transact(mode, work) {
  const transaction = (await opened()).transaction(STORES, mode);
  const wanted = work(...STORES.map((name) => transaction.objectStore(name)));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(wanted?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export async function listTitles() {
  const titles = await transact("readonly", (store) => store.getAll());
  return titles.sort((first, second) => second.updated - first.updated);
}

export const loadConversation = (id) => transact("readonly", (_, store) => store.get(id));

/** If another tab has changed it meanwhile, it is saved under a new id, so that both are kept. */
export function saveConversation(conversation) {
  const { content } = conversation.messages[0];
  const text = Array.isArray(content) ? content.find((part) => part.text)?.text : content;
  const title = (text || "Image").slice(0, TITLE_CHARACTERS);
  return transact("readwrite", (titles, conversations) => {
    titles.get(conversation.id).onsuccess = ({ target }) => {
      const storedAt = target.result?.updated ?? 0;
      if (storedAt > conversation.updated) conversation.id = newId();
      conversation.updated = Math.max(Date.now(), storedAt + 1);
      titles.put({ id: conversation.id, title, updated: conversation.updated });
      conversations.put(conversation);
      target.transaction.commit(); // or a reload could still undo it
    };
  });
}

export function deleteConversation(id) {
  return transact("readwrite", (titles, conversations) => {
    titles.delete(id);
    conversations.delete(id);
  });
}

// A card for each model in the machine view: its state, its load, and a button to load or unload it.

import { request } from "./api.js";
import { button, byId, element, formatBytes, formatCount, formatSeconds, say } from "./dom.js";

const RATE_SECONDS = 10;
const LATENCY_SECONDS = 60;

const scrapes = []; // of the last minute
const cards = new Map(); // by name. They are updated in place, so that a button keeps the focus.
let mayAdminister = false;

export function addScrape(scrape) {
  scrapes.push(scrape);
  while (scrape.time - scrapes[0].time > LATENCY_SECONDS) scrapes.shift();
}

export function offerLoading(isOffered) {
  mayAdminister = isOffered;
  byId("admin-hint").hidden = isOffered;
}

/** `listed` is from /v1/models, which also has the models that have never been loaded. */
export function drawModels(listed) {
  const now = scrapes.at(-1);
  if (!now) return;
  const neverLoaded = listed.filter((card) => !card.loaded && card.max_model_len === null);
  const names = new Set([...now.models, ...neverLoaded.map(({ id }) => id)]);
  for (const [name, card] of cards) {
    if (!names.has(name)) {
      card.node.remove();
      cards.delete(name);
    }
  }
  for (const name of names) {
    if (!cards.has(name)) cards.set(name, new ModelCard(name));
    cards.get(name).update(now);
  }
}

class ModelCard {
  #name;
  #isLoaded = false;
  #isChanging = false;
  #state = element("span");
  #figures = element("dl");
  #button = button("", () => this.#change());

  constructor(name) {
    this.#name = name;
    const title = element("h3", {}, name);
    const head = element("div", { className: "toolbar" }, title, this.#state, this.#button);
    this.node = element("li", {}, head, this.#figures);
    byId("model-cards").append(this.node);
  }

  update(now) {
    const labels = { model_name: this.#name };
    this.#isLoaded = now.total("ebbtide:model_loaded", labels) > 0;
    const isLoading = this.#isChanging || now.total("ebbtide:model_loading", labels) > 0;
    const absent = isLoading ? "loading" : "not loaded";
    this.#state.textContent = this.#isLoaded ? "loaded" : absent;
    this.#state.className = this.#isLoaded ? "state on" : "state";
    this.#button.textContent = this.#isLoaded ? "Unload" : "Load";
    this.#button.ariaLabel = `${this.#button.textContent} ${this.#name}`;
    this.#button.hidden = !mayAdminister;
    const figures = now.models.includes(this.#name) ? figuresOf(now, labels) : {};
    const items = Object.entries(figures).map(([name, value]) =>
      element("div", {}, element("dt", {}, name), element("dd", {}, value)),
    );
    this.#figures.replaceChildren(...items);
  }

  async #change() {
    if (this.#isChanging) return;
    this.#isChanging = true;
    say(byId("admin-error"), "");
    try {
      const path = this.#isLoaded ? "models/unload" : "models/load";
      await request(path, { body: { model: this.#name } });
    } catch (error) {
      say(byId("admin-error"), error.message);
    }
    this.#isChanging = false;
  }
}

function figuresOf(now, labels) {
  const total = (name) => now.total(name, labels);
  // A restarted server counts from zero again.
  const gained = (name, since) => Math.max(0, total(name) - since.total(name, labels));
  const rate = (name) => {
    const since = scrapes.find(({ time }) => now.time - time <= RATE_SECONDS);
    return since === now ? "–" : `${formatCount(gained(name, since) / (now.time - since.time))}/s`;
  };
  const mean = (name) => {
    const count = gained(`${name}_count`, scrapes[0]);
    return count ? formatSeconds(gained(`${name}_sum`, scrapes[0]) / count) : "–";
  };
  const queries = total("vllm:prefix_cache_queries_total");
  const hits = total("vllm:prefix_cache_hits_total");
  const memory = Object.entries(now.memoryOf(labels));
  return {
    Running: formatCount(total("vllm:num_requests_running")),
    Waiting: formatCount(total("vllm:num_requests_waiting")),
    "Prompt tokens": rate("vllm:prompt_tokens_total"),
    "Output tokens": rate("vllm:generation_tokens_total"),
    "First token": mean("vllm:time_to_first_token_seconds"),
    "Next tokens": mean("vllm:inter_token_latency_seconds"),
    "Cache hits": queries ? `${formatCount((100 * hits) / queries)}%` : "–",
    ...Object.fromEntries(memory.map(([name, bytes]) => [name, formatBytes(bytes)])),
  };
}

// One reading of /metrics, in Prometheus's text format.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));

export class Scrape {
  #samples = new Map(); // by name: [{labels, value}]
  time = Date.now() / 1000;

  constructor(text) {
    for (const line of text.split("\n")) {
      const [, name, labelText = "", value] = SAMPLE.exec(line) ?? [];
      if (!name || name.endsWith("_bucket")) continue;
      const pairs = [...labelText.matchAll(LABEL)].map(([, key, each]) => [key, unescaped(each)]);
      if (!this.#samples.has(name)) this.#samples.set(name, []);
      this.#samples.get(name).push({ labels: Object.fromEntries(pairs), value: Number(value) });
    }
  }

  /** The sum of the samples that have these labels, over all replicas. */
  total(name, wanted = {}) {
    const hasLabels = ({ labels }) => Object.keys(wanted).every((key) => labels[key] === wanted[key]);
    const samples = (this.#samples.get(name) ?? []).filter(hasLabels);
    return samples.reduce((sum, { value }) => sum + value, 0);
  }

  /** Then the limit is for the GPU's memory, and the resident size is the host's. */
  get isOnGpu() {
    return this.total("ebbtide:device_info", { device: "cuda" }) > 0;
  }

  get models() {
    const samples = this.#samples.get("ebbtide:model_loaded") ?? [];
    return [...new Set(samples.map(({ labels }) => labels.model_name))];
  }

  /** Bytes that count against the limit for a model, or for all the models. */
  memoryOf(labels = {}) {
    const kv = (state) => this.total("ebbtide:kv_memory_bytes", { ...labels, state });
    const weights = this.total("ebbtide:model_memory_bytes", { ...labels, use: "weights" });
    return {
      Weights: weights,
      Scratch: this.total("ebbtide:model_memory_bytes", labels) - weights,
      "KV in use": kv("live"),
      "KV cached": kv("cached") + kv("spare") + kv("releasing"),
    };
  }
}

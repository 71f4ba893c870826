// Starts the page: its two views, its colours, and the loop that watches the server.

import { request, requestJson } from "./api.js";
import { addPoint, drawChart } from "./chart.js";
import { setModels, startChat } from "./chat.js";
import { byId, formatBytes } from "./dom.js";
import { askForKey } from "./key.js";
import { addScrape, drawModels, offerLoading } from "./models.js";
import { Scrape } from "./scrape.js";

const THEME = "ebbtide.theme";
const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 10_000;

let listed = []; // the cards of /v1/models
let listedFor = null; // the server's models when those were fetched

function showView() {
  const view = location.hash === "#machine" ? "machine" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    byId(name).hidden = name !== view;
    link.ariaCurrent = name === view ? "page" : null;
  }
  drawMachine();
}

function drawMachine() {
  if (byId("machine").hidden) return;
  drawChart();
  drawModels(listed);
}

function showTheme() {
  const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = byId("theme").value || (isDark ? "dark" : "light");
  drawMachine();
}

async function fetchModels(asks) {
  try {
    listed = (await requestJson("v1/models", { asks })).data;
    setModels(listed);
    const { paths } = await requestJson("openapi.json", { asks });
    offerLoading("/models/load" in paths);
  } catch {
    // No key was given, or the server is away. The header's button and the banner show which.
  }
}

function showGauge(scrape) {
  const used = scrape.total(`ebbtide:memory_${scrape.isOnGpu ? "charged" : "resident"}_bytes`);
  const limit = scrape.total("ebbtide:memory_limit_bytes");
  const [text, meter] = byId("gauge").children;
  text.textContent = `${scrape.isOnGpu ? "GPU: " : ""}${formatBytes(used)} of ${formatBytes(limit)}`;
  Object.assign(meter, { max: limit, value: used });
  byId("gauge").hidden = false;
}

async function poll() {
  let scrape;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const response = await request("metrics?quiet", { signal, asks: false });
    scrape = new Scrape(await response.text());
  } catch {
    listedFor = "nothing"; // whatever comes back may serve other models
  }
  byId("offline").hidden = Boolean(scrape);
  if (!scrape) return;
  const models = JSON.stringify(scrape.models);
  if (listedFor !== null && models !== listedFor) fetchModels(false);
  listedFor = models;
  addPoint(scrape);
  addScrape(scrape);
  showGauge(scrape);
  drawMachine();
}

async function watch() {
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

byId("theme").value = localStorage.getItem(THEME) ?? "";
byId("theme").onchange = () => {
  localStorage.setItem(THEME, byId("theme").value);
  showTheme();
};
byId("change-key").onclick = async () => {
  if (await askForKey("Give another key, or leave it empty to forget this one.")) fetchModels(true);
};
matchMedia("(prefers-color-scheme: dark)").onchange = showTheme;
addEventListener("hashchange", showView);
addEventListener("focus", () => fetchModels(false));

showTheme();
showView();
watch();
await startChat();
await fetchModels(true);
if (!matchMedia("(pointer: coarse)").matches) byId("prompt").focus();

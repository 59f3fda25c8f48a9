// Polls the server while the page is in view, and asks for a key when the server does.

import { ApiError, hasKey, readState, setKey } from "./api.js";
import { showFigures, showLatency } from "./charts.js";
import { showPools } from "./pools.js";
import { clearPrompt, startPrompt } from "./prompt.js";
import { showRequests } from "./requests.js";
import { duration, find } from "./view.js";

/**
 * @typedef {import("./api.js").Live} Live
 * @typedef {import("./api.js").Status} Status
 */

const POLL_MS = 1000;
const keyInput = /** @type {HTMLInputElement} */ (find("#key"));

let model = "";
let latestPoll = 0; // the answer to an earlier one, which may have had another key, is dropped

/**
 * @param {string} words
 * @param {string} mood
 */
function showHealth(words, mood) {
  const badge = find("#health");
  if (badge.textContent !== words) badge.textContent = words; // a screen reader hears each change
  badge.className = `badge ${mood}`;
}

/** @param {Status} status */
function showWorkersHealth({ workers }) {
  const ready = workers.filter((worker) => worker.state === "ready").length;
  if (workers.length === 0) showHealth("No workers yet", "warn");
  else if (ready === workers.length) showHealth(`${ready} of ${ready} workers ready`, "good");
  else showHealth(`${ready} of ${workers.length} workers ready`, ready > 0 ? "warn" : "bad");
}

/**
 * @param {Status} status
 * @param {Live} live
 */
function show(status, live) {
  model = status.model;
  document.title = `stserve · ${model}`;
  find("#model").textContent = model;
  find("#about").textContent =
    `v${status.version} · up ${duration(Math.ceil(live.uptime_s) * 1e3)}`;
  find("#forget").hidden = !hasKey();
  find("#trouble").hidden = find("#login").hidden = true;
  find("#main").hidden = false;
  find("#main").classList.remove("stale");
  showWorkersHealth(status);
  showFigures(live);
  showPools(status, live);
  showLatency("#ttft", live, "ttft_ms");
  showLatency("#tpot", live, "tpot_ms");
  showRequests(live);
}

function askForKey() {
  find("#login-error").textContent = hasKey() ? "The server did not accept that key." : "";
  setKey("");
  clearPrompt();
  document.title = "stserve";
  find("#model").textContent = find("#about").textContent = "";
  find("#main").hidden = find("#trouble").hidden = find("#forget").hidden = true;
  find("#login").hidden = false;
  showHealth("Locked", "");
  keyInput.focus();
}

/** @param {Error} error */
function showTrouble(error) {
  find("#trouble").textContent = `Cannot read the server's state: ${error.message}. Trying again.`;
  find("#trouble").hidden = false;
  find("#main").classList.add("stale");
  showHealth("Not connected", "bad");
}

async function poll() {
  const number = ++latestPoll;
  const state = await readState().catch((/** @type {Error} */ error) => error);
  if (number !== latestPoll) return;
  if (state instanceof ApiError && state.status === 401) {
    askForKey();
    return;
  }
  setTimeout(() => number === latestPoll && !document.hidden && poll(), POLL_MS);
  if (state instanceof Error) showTrouble(state);
  else show(...state);
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(keyInput.value.trim());
  keyInput.value = "";
  poll();
});
find("#forget").addEventListener("click", () => {
  setKey("");
  poll();
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
startPrompt(() => model);
poll();

// The pools' workers, with their queues and caches, and the blocks that flow between the pools.

import { amount, bytes, element, fact, find, sum } from "./view.js";

/**
 * @typedef {import("./api.js").Live} Live
 * @typedef {import("./api.js").Status} Status
 * @typedef {import("./api.js").Worker} Worker
 */

const SEATS = 20;
const CACHE_CELLS = 56;
const TRAVELLERS = 24;
const LANES = 3;
const GOLDEN_RATIO = 0.618034; // its multiples spread evenly, however many are taken

/**
 * @param {string} classes
 * @param {Record<string, number>} counts how many cells have each class
 * @returns {HTMLElement}
 */
function cells(classes, counts) {
  const made = Object.entries(counts).flatMap(([kind, count]) =>
    Array.from({ length: count }, () => element("i", kind)),
  );
  return element("div", classes, ...made);
}

/**
 * A mark for each sequence, or for its share of them once they are many.
 * @param {Worker["requests"]} requests
 * @returns {HTMLElement}
 */
function seats({ running, waiting }) {
  const scale = Math.min(1, SEATS / (running + waiting));
  const queue = Math.ceil(waiting * scale);
  const taken = Math.min(Math.ceil(running * scale), SEATS - queue);
  return cells("seats", { running: taken, queue, vacant: SEATS - taken - queue });
}

/**
 * @param {Worker["blocks"]} blocks
 * @returns {HTMLElement}
 */
function cache(blocks) {
  const total = blocks.total || 1;
  const used = Math.ceil((CACHE_CELLS * blocks.used) / total);
  const cached = Math.ceil((CACHE_CELLS * (blocks.used + blocks.cached)) / total) - used;
  const share = (/** @type {number} */ count) => `${Math.round((100 * count) / total)}%`;
  const grid = cells("cache", { used, cached, free: CACHE_CELLS - used - cached });
  const facts = [
    fact(share(blocks.used), "used"),
    fact(share(blocks.cached), "cached"),
    fact(amount(blocks.total), "blocks"),
  ];
  return element("div", "gauge", element("div", "facts", ...facts), grid);
}

/**
 * @param {Worker} worker
 * @param {import("./api.js").WorkerRates} [rates]
 * @returns {HTMLElement}
 */
function workerCard(worker, rates) {
  const mood = { ready: "good", down: "bad" }[worker.state] ?? "warn";
  const restarts = worker.restarts > 0 ? `restarted ${worker.restarts}×` : "";
  const whereabouts = [worker.name, worker.devices.join(" "), worker.hosts.join(" "), restarts];
  const words = whereabouts.filter(Boolean).join(" · ");
  const place = element("bdi", "place", words);
  place.title = words;
  const rate =
    worker.role === "prefill" ? rates?.prompt_tokens_per_s : rates?.generation_tokens_per_s;
  const load = [
    fact(amount(worker.requests.running), "running"),
    fact(amount(worker.requests.waiting), "waiting"),
    fact(amount(Math.round(rate ?? 0)), "tok/s"),
  ];
  return element(
    "div",
    "worker",
    element(
      "div",
      "facts",
      element("b", "", worker.id),
      place,
      element("span", mood, worker.state),
    ),
    element("div", "gauge", element("div", "facts", ...load), seats(worker.requests)),
    cache(worker.blocks),
  );
}

/**
 * @param {string} role
 * @param {Status} status
 * @param {Live} live
 */
function showPool(role, status, live) {
  const rates = new Map(live.workers.map((worker) => [worker.id, worker]));
  const workers = status.workers.filter((worker) => worker.role === role);
  const cards = workers.map((worker) => workerCard(worker, rates.get(worker.id)));
  if (cards.length === 0) cards.push(element("p", "empty", "No workers"));
  find(`#${role} .workers`).replaceChildren(...cards);
  const unread = sum(workers, (worker) => rates.get(worker.id)?.waiting_prompt_tokens ?? 0);
  const used = sum(workers, (worker) => worker.blocks.used);
  find(`#${role} .note`).replaceChildren(
    ...(role === "decode" ? [] : [fact(amount(unread), "prompt tokens waiting")]),
    ...(role === "prefill" ? [] : [fact(amount(used), "blocks in use")]),
  );
}

/**
 * @param {number} index
 * @returns {HTMLElement}
 */
function traveller(index) {
  const made = element("i", "");
  made.style.setProperty("--lane", String(index % LANES));
  made.style.setProperty("--phase", String((index * GOLDEN_RATIO) % 1));
  return made;
}

/**
 * @param {Status} status
 * @param {Live} live
 */
function showFlow(status, live) {
  const rate = live.throughput.migrated_blocks_per_s;
  const wanted = Math.min(Math.ceil(2.5 * Math.log2(1 + rate)), TRAVELLERS);
  const lanes = find("#lanes");
  while (lanes.children.length > wanted) lanes.lastChild?.remove();
  while (lanes.children.length < wanted) lanes.append(traveller(lanes.children.length));
  const { transport } = status.migration;
  const by = transport === "none" ? "" : ` by ${transport === "nccl" ? "NCCL" : transport}`;
  find("#flow-rate").textContent = `${amount(rate)} a second →`;
  find("#flow-note").textContent = `${bytes(live.throughput.migrated_bytes_per_s)}/s${by}`;
}

/**
 * @param {Status} status
 * @param {Live} live
 */
export function showPools(status, live) {
  const together = status.workers.filter((worker) => worker.role === "both").length;
  find("#both").hidden = together === 0;
  for (const part of ["#prefill", "#flow", "#decode"]) {
    find(part).hidden = together > 0 && together === status.workers.length;
  }
  for (const role of ["prefill", "decode", "both"]) showPool(role, status, live);
  showFlow(status, live);
}

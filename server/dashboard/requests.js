// Recent requests, each as a bar of the stages that its time went to.

import { amount, duration, element, find, sum } from "./view.js";

/**
 * @typedef {import("./api.js").Live} Live
 * @typedef {import("./api.js").Timeline} Timeline
 */

const ROWS = 10;
const ROWS_IN_FLIGHT = 3; // under load, the newest would otherwise all be unfinished
const LABEL_PX = 70;
const ENDINGS = ["finished", "failed", "abandoned"];

/**
 * @param {Timeline} request
 * @returns {number}
 */
function totalMs(request) {
  return sum(Object.values(request.stages_ms), (ms) => ms);
}

/**
 * @param {Timeline} request
 * @param {number} longestMs
 * @returns {HTMLElement}
 */
function stages(request, longestMs) {
  const taken = Object.entries(request.stages_ms).filter(([, ms]) => ms > 0);
  const bars = taken.map(([stage, ms]) => {
    const bar = element("i", stage);
    bar.style.width = `calc((100% - ${LABEL_PX}px) * ${ms / longestMs})`;
    return bar;
  });
  const outcome = ENDINGS.includes(request.state) ? request.state : `${request.state}…`;
  const words =
    request.state === "finished" ? duration(totalMs(request)) : (request.error ?? outcome);
  const made = element(
    "div",
    "stages",
    ...bars,
    element("span", request.error ? "bad" : "quiet", words),
  );
  made.title = [...taken.map(([stage, ms]) => `${stage} ${duration(ms)}`), words].join("\n");
  return made;
}

/**
 * @param {?number} ms
 * @param {?number} objective
 * @returns {HTMLElement}
 */
function latency(ms, objective) {
  const missed = ms !== null && objective !== null && ms > objective;
  return element("td", missed ? "number bad" : "number", `${missed ? "▲ " : ""}${duration(ms)}`);
}

/**
 * @param {Timeline} request
 * @param {Live["objectives"]} objectives
 * @param {number} longestMs
 * @returns {HTMLElement}
 */
function row(request, objectives, longestMs) {
  const id = element("code", "", request.id.slice(0, 8));
  id.title = request.id;
  const workers = new Set([request.prefill_worker, request.decode_worker].filter(Boolean));
  const lengths = `${amount(request.prompt_tokens)}, ${amount(request.completion_tokens)}`;
  const tokens = element("td", "wide number", lengths);
  tokens.title = `${request.cached_tokens} of the prompt's tokens were cached`;
  return element(
    "tr",
    "",
    element("td", "", id),
    element("td", "wide quiet", [...workers].join(" → ")),
    tokens,
    element("td", "timeline", stages(request, longestMs)),
    latency(request.ttft_ms, objectives.ttft_ms),
    latency(request.tpot_ms, objectives.tpot_ms),
  );
}

/** @param {Live} live */
export function showRequests(live) {
  const body = find("#requests");
  if (body.matches(":hover") && matchMedia("(hover)").matches) return; // it is being read
  const ended = live.requests.filter((request) => ENDINGS.includes(request.state));
  const running = live.requests.filter((request) => !ENDINGS.includes(request.state));
  const room = Math.max(ROWS_IN_FLIGHT, ROWS - ended.length);
  const shown = [...running.slice(0, room), ...ended].slice(0, ROWS);
  const longestMs = Math.max(...shown.map(totalMs));
  body.replaceChildren(...shown.map((request) => row(request, live.objectives, longestMs)));
  find("#no-requests").hidden = shown.length > 0;
}

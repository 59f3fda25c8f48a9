// The summary's figures, and the charts of latency against its objective.

import { amount, duration, element, find, shape } from "./view.js";

/**
 * @typedef {import("./api.js").Live} Live
 * @typedef {[x: number, y: ?number]} Spot a null breaks the line
 */

const LEAST_SPAN_S = 60;
const MOST_SPAN_S = 120;
const GOODPUT_SHARE = 0.9;
const PLOT = { height: 140, left: 50, right: 2, top: 8, bottom: 18 };

/**
 * @param {Live} live
 * @returns {number} the seconds that a chart covers
 */
function span(live) {
  return live.history.length > LEAST_SPAN_S + 1 ? MOST_SPAN_S : LEAST_SPAN_S;
}

/**
 * @param {Spot[]} spots
 * @param {number} floor the y of zero
 * @returns {{line: string, area: string}} the data of two paths
 */
function trace(spots, floor) {
  /** @type {Spot[][]} */
  const runs = [[]];
  for (const spot of spots) {
    if (spot[1] === null) runs.push([]);
    else runs[runs.length - 1].push(spot);
  }
  const paths = { line: "", area: "" };
  for (const run of runs.filter((each) => each.length > 0)) {
    const line = `M${run.join("L")}h0`; // so that a lone spot is a dot
    paths.line += line;
    paths.area += `${line}V${floor}H${run[0][0]}Z`;
  }
  return paths;
}

/**
 * @param {Live} live
 * @param {keyof import("./api.js").Throughput} rate
 * @returns {SVGElement}
 */
function sparkline(live, rate) {
  const most = Math.max(...live.history.map((point) => point.throughput[rate])) || 1;
  /** @type {Spot[]} */
  const spots = live.history.map((point) => [
    100 * (1 - point.age_s / span(live)),
    19 - (18 * point.throughput[rate]) / most,
  ]);
  const { line, area } = trace(spots, 20);
  return shape(
    "svg",
    { viewBox: "0 0 100 20", preserveAspectRatio: "none", "aria-hidden": "true" },
    shape("path", { class: "area", d: area }),
    shape("path", { class: "curve", d: line }),
  );
}

/**
 * @param {string} classes
 * @param {string} title
 * @param {string} value
 * @param {Node} detail
 * @returns {HTMLElement}
 */
function figure(classes, title, value, detail) {
  const parts = [element("h2", "", title), element("strong", "", value), detail];
  return element("div", `card figure ${classes}`, ...parts);
}

/**
 * @param {Live} live
 * @returns {HTMLElement}
 */
function attainment(live) {
  const { requests, met } = live.attainment;
  const title = "Met both objectives";
  if (requests === 0) {
    const why = live.objectives.ttft_ms === null ? "no objectives" : "no requests";
    return figure("", title, "–", element("span", "aside", why));
  }
  const detail = element(
    "span",
    "aside",
    `${amount(met)} of ${amount(requests)}\nin ${live.window_s} s`,
  );
  const share = `${Math.floor((1000 * met) / requests) / 10}%`;
  return figure(met >= GOODPUT_SHARE * requests ? "good" : "bad", title, share, detail);
}

/** @param {Live} live */
export function showFigures(live) {
  /** @type {[string, string, keyof import("./api.js").Throughput][]} */
  const rates = [
    ["both", "Requests a second", "requests_per_s"],
    ["prefill", "Prompt tokens a second", "prompt_tokens_per_s"],
    ["decode", "Output tokens a second", "generation_tokens_per_s"],
  ];
  const unplaced = live.unplaced > 0 ? `${amount(live.unplaced)} with no worker` : "";
  find("#figures").replaceChildren(
    attainment(live),
    ...rates.map(([hue, title, rate]) =>
      figure(hue, title, amount(live.throughput[rate]), sparkline(live, rate)),
    ),
    figure("", "Requests in flight", amount(live.in_flight), element("span", "aside", unplaced)),
  );
}

/**
 * @param {number} most
 * @returns {number[]} round values from 0 to at least `most`
 */
function ticks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = unit * ([1, 2, 2.5, 5].find((factor) => 4 * factor * unit >= most) ?? 10);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

/**
 * @param {number[]} levels
 * @param {number} seconds
 * @param {(age: number) => number} x
 * @param {(ms: number) => number} y
 * @returns {SVGElement[]}
 */
function axes(levels, seconds, x, y) {
  const label = (/** @type {number} */ age, /** @type {string} */ anchor) =>
    shape(
      "text",
      { x: x(age), y: PLOT.height - 3, "text-anchor": anchor },
      age ? `${age} s ago` : "now",
    );
  return [
    ...levels.flatMap((ms) => [
      shape("path", { class: "grid", d: `M${PLOT.left},${y(ms)}H${x(0)}` }),
      shape(
        "text",
        { x: PLOT.left - 7, y: y(ms) + 4, "text-anchor": "end" },
        ms ? duration(ms) : "0",
      ),
    ]),
    label(seconds, "start"),
    label(seconds / 2, "middle"),
    label(0, "end"),
  ];
}

/**
 * @param {Live} live
 * @param {"ttft_ms"|"tpot_ms"} latency
 * @param {number} width
 * @returns {SVGElement}
 */
function plot(live, latency, width) {
  const objective = live.objectives[latency];
  const worst = Math.max(0, ...live.history.map((point) => point[latency].p90 ?? 0));
  // An objective far above every sample would flatten the curves, and so is only named.
  const inView = objective !== null && (worst === 0 || objective < 10 * worst);
  const levels = ticks(Math.max(worst, inView ? objective * 1.15 : 0) || 100);
  const floor = PLOT.height - PLOT.bottom;
  const x = (/** @type {number} */ age) =>
    PLOT.left + (width - PLOT.left - PLOT.right) * (1 - age / span(live));
  const y = (/** @type {number} */ ms) => floor - ((floor - PLOT.top) * ms) / Math.max(...levels);
  const curve = (/** @type {"p50"|"p90"} */ name) =>
    trace(
      live.history.map((point) => {
        const ms = point[latency][name];
        return [x(point.age_s), ms === null ? null : y(ms)];
      }),
      floor,
    );
  const chart = shape(
    "svg",
    { role: "img", "aria-label": "The median and the 90th percentile over time" },
    ...axes(levels, span(live), x, y),
    shape("path", { class: "area", d: curve("p90").area }),
    shape("path", { class: "curve faint", d: curve("p90").line }),
    shape("path", { class: "curve", d: curve("p50").line }),
  );
  if (objective === null) return chart;
  if (inView)
    chart.append(shape("path", { class: "objective", d: `M${PLOT.left},${y(objective)}H${x(0)}` }));
  const place = { x: PLOT.left + 4, y: inView ? y(objective) - 5 : PLOT.top + 13 };
  const words = `objective ${duration(objective)}${inView ? "" : " ↑"}`;
  chart.append(shape("text", { class: "objective", ...place }, words));
  return chart;
}

/**
 * @param {string} card its selector
 * @param {Live} live
 * @param {"ttft_ms"|"tpot_ms"} latency
 */
export function showLatency(card, live, latency) {
  const percentile = (/** @type {"p50"|"p90"|"p99"} */ name, /** @type {string} */ classes) =>
    element("span", classes, `${name} `, element("b", "", duration(live[latency][name])));
  const note = find(`${card} .note`);
  note.title = `Over the last ${live.window_s} s`;
  note.replaceChildren(
    percentile("p50", "key"),
    percentile("p90", "key faint"),
    percentile("p99", ""),
  );
  const holder = find(`${card} .plot`);
  holder.replaceChildren(plot(live, latency, holder.clientWidth));
}

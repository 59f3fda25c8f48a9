// The server's API, and the key for it. Paths are relative, so that a proxy may add a prefix.

/**
 * @typedef {{p50: ?number, p90: ?number, p99: ?number}} Percentiles
 * @typedef {{requests_per_s: number, prompt_tokens_per_s: number, generation_tokens_per_s: number,
 *   migrated_blocks_per_s: number, migrated_bytes_per_s: number}} Throughput
 * @typedef {{age_s: number, ttft_ms: Percentiles, tpot_ms: Percentiles,
 *   throughput: Throughput}} Point
 * @typedef {{id: string, state: string, error: ?string, prefill_worker: ?string,
 *   decode_worker: ?string, prompt_tokens: number, cached_tokens: number,
 *   completion_tokens: number, ttft_ms: ?number, tpot_ms: ?number,
 *   stages_ms: Record<string, number>}} Timeline
 * @typedef {{id: string, waiting_prompt_tokens: number, prompt_tokens_per_s: number,
 *   generation_tokens_per_s: number}} WorkerRates
 * @typedef {{uptime_s: number, window_s: number, objectives: {ttft_ms: ?number, tpot_ms: ?number},
 *   ttft_ms: Percentiles, tpot_ms: Percentiles, throughput: Throughput,
 *   attainment: {requests: number, met: number}, in_flight: number, unplaced: number,
 *   workers: WorkerRates[], history: Point[], requests: Timeline[]}} Live
 * @typedef {{id: string, name: ?string, role: string, state: string, devices: string[],
 *   hosts: string[], restarts: number, blocks: {total: number, cached: number, used: number},
 *   requests: {running: number, waiting: number}}} Worker
 * @typedef {{model: string, version: string, workers: Worker[],
 *   migration: {transport: string}}} Status
 */

const KEY_ITEM = "stserve-key";
const READ_TIMEOUT_MS = 10000;

export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {{message?: string, code?: string}} error the server's own
   */
  constructor(status, error) {
    super(error.message ?? `the server answered ${status}`);
    this.status = status;
    this.code = error.code;
  }
}

// A browser that blocks storage throws; the key then lasts until the page is reloaded.
/** @returns {?Storage} */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

let key = storage()?.getItem(KEY_ITEM) ?? "";

/** @returns {boolean} */
export function hasKey() {
  return key !== "";
}

/** @param {string} text an empty one forgets the key */
export function setKey(text) {
  key = text;
  storage()?.setItem(KEY_ITEM, key);
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
async function call(path, options) {
  const headers = new Headers(options.headers);
  // A header is a string of bytes.
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte));
  if (key) headers.set("Authorization", `Bearer ${bytes.join("")}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error ?? {});
}

/** @returns {Promise<[Status, Live]>} */
export function readState() {
  const signal = AbortSignal.timeout(READ_TIMEOUT_MS);
  const read = async (/** @type {string} */ path) => (await call(path, { signal })).json();
  return Promise.all([read("admin/status"), read("admin/live")]);
}

/**
 * @typedef {{choices: {text?: string, delta?: {content?: ?string, reasoning_content?: ?string}}[],
 *   usage?: ?{completion_tokens: number}}} Chunk
 */

/**
 * Yields the chunks of a stream from one of OpenAI's routes.
 * @param {string} path
 * @param {object} fields
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const response = await call(path, { method: "POST", headers, body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader?.read(); part && !part.done; part = await reader?.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(response.status, chunk.error);
      yield chunk;
    }
  }
  throw new Error("the connection ended before the reply did");
}

// The box for trying a prompt.

import { ApiError, stream } from "./api.js";
import { duration, element, fact, find } from "./view.js";

const form = /** @type {HTMLFormElement} */ (find("#try"));
const prompt = /** @type {HTMLTextAreaElement} */ (find("#prompt"));
const mode = /** @type {HTMLSelectElement} */ (find("#mode"));
const length = /** @type {HTMLInputElement} */ (find("#length"));
const send = /** @type {HTMLButtonElement} */ (find("#send"));
const output = find("#output");

/** @type {?AbortController} */
let running = null;

/**
 * @param {string} model
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<import("./api.js").Chunk>}
 */
async function* ask(model, signal) {
  const fields = { model, max_tokens: length.valueAsNumber };
  if (mode.value === "chat") {
    const messages = [{ role: "user", content: prompt.value }];
    try {
      yield* stream("v1/chat/completions", { ...fields, messages }, signal);
      return;
    } catch (error) {
      if (!(error instanceof ApiError && error.code === "no_chat_template")) throw error;
      mode.value = "completion";
    }
  }
  yield* stream("v1/completions", { ...fields, prompt: prompt.value }, signal);
}

/**
 * @param {string} model
 * @param {AbortSignal} signal
 */
async function showReply(model, signal) {
  const [thought, answer] = [element("span", "quiet"), element("span", "")];
  output.replaceChildren(thought, answer);
  const timing = find("#timing");
  timing.replaceChildren();
  const sent = performance.now();
  let first = 0;
  for await (const { choices, usage } of ask(model, signal)) {
    const following = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
    thought.append(choices[0]?.delta?.reasoning_content ?? "");
    answer.append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
    if (following) output.scrollTop = output.scrollHeight;
    if (first === 0) {
      first = performance.now();
      timing.append(fact(duration(first - sent), "TTFT"));
    }
    if (usage && usage.completion_tokens > 1) {
      const tpot = (performance.now() - first) / (usage.completion_tokens - 1);
      timing.append(fact(duration(tpot), "TPOT"));
    }
  }
}

/** @param {string} model */
async function submit(model) {
  running = new AbortController();
  const { signal } = running;
  send.textContent = "Stop";
  find("#try-error").textContent = "";
  try {
    await showReply(model, signal);
  } catch (error) {
    if (!signal.aborted) find("#try-error").textContent = /** @type {Error} */ (error).message;
  }
  running = null;
  send.textContent = "Send";
}

/** Ends any reply, and forgets what was asked and answered. */
export function clearPrompt() {
  running?.abort();
  form.reset();
  output.replaceChildren();
}

/** @param {() => string} model gives the served name */
export function startPrompt(model) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) submit(model());
  });
  send.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

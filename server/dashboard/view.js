// Making elements and formatting figures. Strings only ever become text nodes and attributes.

/**
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function find(selector) {
  const found = document.querySelector(selector);
  if (!(found instanceof HTMLElement)) throw new Error(`the page has no ${selector}`);
  return found;
}

/**
 * @param {string} tag
 * @param {string} classes
 * @param {...(Node|string)} children
 * @returns {HTMLElement}
 */
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/**
 * @param {string} tag
 * @param {Record<string, string|number>} attributes
 * @param {...(Node|string)} children
 * @returns {SVGElement}
 */
export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/**
 * A figure in bold, and what it counts.
 * @param {string} value
 * @param {string} label
 * @param {string} [classes]
 * @returns {HTMLElement}
 */
export function fact(value, label, classes = "") {
  return element("span", classes, element("b", "", value), ` ${label}`);
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/**
 * @param {number} value
 * @returns {string} with about three digits: 0.4, 12.5, 830, 41.2K
 */
export function amount(value) {
  return COMPACT.format(value);
}

/**
 * @param {?number} ms
 * @returns {string}
 */
export function duration(ms) {
  if (ms === null) return "–";
  if (ms < 999.5) return `${amount(ms)} ms`;
  if (ms < 120e3) return `${amount(ms / 1e3)} s`;
  if (ms < 7200e3) return `${Math.round(ms / 60e3)} min`;
  return ms < 172800e3 ? `${Math.round(ms / 3600e3)} h` : `${Math.round(ms / 86400e3)} days`;
}

/**
 * @param {number} count
 * @returns {string}
 */
export function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(count * 1.0005, 1)) / 3), units.length - 1);
  return `${amount(count / 1000 ** power)} ${units[power]}`;
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number} part
 * @returns {number}
 */
export function sum(items, part) {
  return items.reduce((total, item) => total + part(item), 0);
}

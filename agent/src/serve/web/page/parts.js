// Elements and figures. Strings become text nodes, so nothing from the agent is ever read as HTML.

/** @typedef {Node | string} Content */

/** @type {(tag: string, classes: string, ...children: Content[]) => HTMLElement} */
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/** @type {(text: string) => HTMLElement} */
export const aside = (text) => element("p", "faint", text);

/** @type {(titles: string[], rows: Content[][], otherwise: string) => HTMLElement} */
export function table(titles, rows, otherwise) {
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const all = element("table", "", row("th", titles), ...rows.map((cells) => row("td", cells)));
  return rows.length ? element("div", "scroll", all) : aside(otherwise);
}

/** @type {(values: Record<string, string>) => HTMLElement} */
export function facts(values) {
  const pairs = Object.entries(values).map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value)));
  return element("dl", "", ...pairs);
}

/** @type {Record<string, string | undefined>} */
const TONES = { up: "good", down: "bad", standby: "idle", draining: "idle" };

/** @type {(condition: string, reasons?: string[]) => string} */
export const tone = (condition, reasons = []) =>
  (condition === "up" && reasons.length ? undefined : TONES[condition]) ?? "fair";

/** @type {(condition: string, reasons?: string[]) => HTMLElement} */
export const badge = (condition, reasons) => element("span", `badge ${tone(condition, reasons)}`, condition);

/** @type {(value: number, unit: string) => string} */
function scaled(value, unit) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)} ${" kMGTP"[power].trim()}${unit}`;
}

/** @type {(count: number) => string} */
export const bytes = (count) => scaled(count, "B");

/** @type {(bits: number | null) => string} */
export const rate = (bits) => (bits === null ? "–" : scaled(bits, "bit/s"));

/** @type {(seconds: number | null) => string} */
export const delay = (seconds) => (seconds === null ? "–" : `${(seconds * 1000).toFixed(1)} ms`);

/** @type {(share: number) => string} */
export const percent = (share) => `${Math.round(share * 100)}%`;

/** @type {(at: number) => string} */
export const time = (at) =>
  new Date(at * 1000).toLocaleString([], { weekday: "short", hour: "numeric", minute: "2-digit", second: "2-digit" });

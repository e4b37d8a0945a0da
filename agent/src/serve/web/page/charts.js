// The history, as charts and as a timeline.

import { badge, delay, element, percent, rate, table, time, tone } from "./parts.js";

/** @typedef {{ from: number, to: number }} Period */
/** @typedef {(before: Sample, after: Sample, link: string) => number | null} Measure */

const SIZE = 1000;

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Node[]) => SVGElement} */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.append(...children);
  return made;
}

/** @type {(kind: string, label: string, shapes: SVGElement[]) => SVGElement} */
const canvas = (kind, label, shapes) =>
  shape("svg", { class: kind, role: "img", "aria-label": label, viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, ...shapes);

/** @type {(period: Period, at: number) => number} */
const across = ({ from, to }, at) => (Math.max(at - from, 0) / Math.max(to - from, 1)) * SIZE;

/** @type {(left: Node | string, right: Node | string) => HTMLElement} */
const ends = (left, right) => element("div", "ends faint", element("span", "", left), element("span", "", right));

/** A counter starts again when its link is made anew. @type {(counter: "download_bytes" | "upload_bytes" | "wins") => Measure} */
const growth = (counter) => (before, after, link) => {
  const grown = (after.links[link]?.[counter] ?? NaN) - (before.links[link]?.[counter] ?? NaN);
  return grown >= 0 ? grown : null;
};

/** @type {(counter: "download_bytes" | "upload_bytes") => Measure} */
export const bitRate = (counter) => (before, after, link) => {
  const grown = growth(counter)(before, after, link);
  return grown === null ? null : (grown * 8) / (after.at - before.at);
};

/** @type {Measure} */
function shareOfWins(before, after, link) {
  const wins = (/** @type {string} */ name) => growth("wins")(before, after, name) ?? 0;
  const all = Object.keys(after.links).reduce((sum, name) => sum + wins(name), 0);
  return all ? wins(link) / all : null;
}

/** @type {[string, Measure, (value: number) => string][]} */
const CHARTS = [
  ["Download", bitRate("download_bytes"), rate],
  ["Upload", bitRate("upload_bytes"), rate],
  ["Round trip (SRTT)", (_, after, link) => after.links[link]?.srtt_seconds ?? null, delay],
  ["Share of wins", shareOfWins, percent],
];

/** @type {(samples: Sample[], period: Period, links: string[]) => HTMLElement[]} */
export function charts(samples, period, links) {
  return CHARTS.map(([title, measure, format]) => {
    const series = links.map((link) => samples.slice(1).map((after, index) => measure(samples[index], after, link)));
    const most = measure === shareOfWins ? 1 : Math.max(0, ...series.flat().map(Number));
    const lines = series.map((values, number) => {
      // A value after a gap begins a new line, from the sample before.
      const steps = values.map((value, index) => {
        const [from, to] = [index, index + 1].map((place) => across(period, samples[place].at));
        const y = SIZE - (Number(value) / (most || 1)) * SIZE;
        const start = (values[index - 1] ?? null) === null ? `M${from},${y}` : "";
        return value === null ? "" : `${start}L${to},${y}`;
      });
      return shape("path", { class: `link-${number}`, d: steps.join("") });
    });
    const top = ends(element("strong", "", title), `0 to ${format(most)}`);
    return element("figure", "", top, canvas("plot", title, lines), ends(time(period.from), "now"));
  });
}

/** @type {(changes: Change[], period: Period, links: string[]) => Element[]} */
export function timeline(changes, period, links) {
  const spells = changes.map((change, index) => {
    const next = changes.find((later, place) => place > index && later.link === change.link);
    return { ...change, until: next?.at };
  }).filter(({ until }) => (until ?? period.to) >= period.from);
  const bands = links.flatMap((link) => {
    const parts = spells.filter((spell) => spell.link === link).map(({ at, until, condition, reasons }) => {
      const x = across(period, at);
      const width = across(period, until ?? period.to) - x;
      return { class: tone(condition, reasons), x, width: Math.max(width, 3), height: SIZE };
    });
    // A short outage must not be painted over.
    parts.sort((a, b) => Number(b.class === "good") - Number(a.class === "good"));
    return [element("div", "faint", link), canvas("band", link, parts.map((part) => shape("rect", part)))];
  });
  const rows = spells.filter(({ condition, reasons }) => tone(condition, reasons) !== "good").reverse()
    .map(({ at, until, link, condition, reasons }) =>
      [time(at), until === undefined ? "still" : `${until - at} s`, link, badge(condition, reasons), reasons.join("; ")]);
  return [...bands, table(["Began", "Lasted", "Link", "State", "Reason"], rows, "Every link has been up throughout.")];
}

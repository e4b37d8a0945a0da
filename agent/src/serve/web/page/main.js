// Asks the agent, and puts the answers on the page.

import { charts, timeline } from "./charts.js";
import { element, time } from "./parts.js";
import * as view from "./view.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** Keeps the place to which a table has been scrolled. @type {(id: string, ...children: (Node | string)[]) => void} */
function show(id, ...children) {
  const scrolled = () => byId(id).querySelector(".scroll");
  const [left, top] = [scrolled()?.scrollLeft, scrolled()?.scrollTop];
  byId(id).replaceChildren(...children);
  scrolled()?.scrollTo({ left, top });
}

/** @type {<T>(path: string) => Promise<T>} */
async function ask(path) {
  // A relative address would carry the password along, if the page's has one, and fetch refuses that.
  const folder = location.origin + location.pathname.replace(/[^/]*$/, "");
  const response = await fetch(`${folder}api/${path}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) {
    throw new Error(await response.text());
  }
  return response.json();
}

/** @type {{ status: Status, past: Past, sample: Sample } | undefined} */
let latest;

function showHistory() {
  if (latest) {
    const { past, status } = latest;
    const samples = /** @type {HTMLSelectElement} */ (byId("span")).value === "day" ? past.day : past.hour;
    const period = { from: samples[0]?.at ?? past.now, to: past.now };
    const names = status.links.map((link) => link.interface);
    show("keys", ...names.map((name, number) => element("span", `key link-${number}`, name)));
    show("charts", ...charts(samples, period, names));
    show("timeline", ...timeline(past.changes, period, names));
  }
}

async function refresh() {
  const status = /** @type {Status} */ (await ask("status"));
  const sample = { at: Date.now() / 1000, links: Object.fromEntries(status.links.map((link) => [link.interface, link])) };
  const past = /** @type {Past} */ (await ask("history"));
  const [flows, races] = [status.flows, status.races].map((count) => count.toLocaleString());
  show("summary", `${flows} flows · ${races} races · version ${status.version}`);
  show("links", ...view.links(status, past.changes, latest?.sample ?? { at: 0, links: {} }, sample));
  show("bond", ...(status.bond ? view.bond(status.bond) : []));
  byId("bond").hidden = !status.bond;
  latest = { status, past, sample };
  showHistory();
}

/** @type {(work: () => Promise<void>, failed: (error: Error) => void) => Promise<void>} */
async function repeat(work, failed) {
  // A tab that nobody sees need not make the router walk its flows.
  if (!document.hidden) {
    await work().catch(failed);
  }
  setTimeout(repeat, REFRESH_MS, work, failed);
}

/** @type {(id: string) => (error: Error) => void} */
const complainIn = (id) => (error) => show(id, element("p", "toned bad", error.message));

/** @type {<T>(name: string, draw: (answer: T) => Node[]) => void} */
function answerForm(name, draw) {
  byId(name).addEventListener("submit", (event) => {
    event.preventDefault();
    const fields = [...byId(name).querySelectorAll("input")].map((input) => [input.name, input.value]);
    ask(`${name}?${new URLSearchParams(fields)}`)
      .then((answer) => show(`${name}-answer`, ...draw(answer)))
      .catch(complainIn(`${name}-answer`));
  });
}

/** @type {(isGone: boolean) => void} */
function setGone(isGone) {
  const since = latest ? ` What you see is from ${time(latest.sample.at)}.` : "";
  show("gone", `The agent does not answer.${since} This page keeps trying.`);
  byId("gone").hidden = !isGone;
  document.title = isGone ? "synrace: no answer" : "synrace";
}

answerForm("flows", view.flows);
answerForm("explain", view.explanation);
byId("span").addEventListener("change", showHistory);
repeat(() => refresh().then(() => setGone(false)), () => setGone(true));
repeat(async () => show("hosts", view.hosts(await ask("hosts"))), complainIn("hosts"));

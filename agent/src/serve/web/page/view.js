// The agent's answers, as cards and tables.

import { bitRate } from "./charts.js";
import { aside, badge, bytes, delay, element, facts, percent, rate, table, tone } from "./parts.js";

const MOST_HOSTS = 10;
/** The agent sends no more. */
const MOST_FLOWS = 200;

/** @type {(status: Status, changes: Change[], before: Sample, after: Sample) => HTMLElement[]} */
export function links(status, changes, before, after) {
  return status.links.map((link, number) => {
    const name = link.interface;
    const { condition, reasons } = changes.filter((change) => change.link === name).pop() ?? { condition: "new", reasons: [] };
    const figures = facts({
      Download: rate(bitRate("download_bytes")(before, after, name)),
      Upload: rate(bitRate("upload_bytes")(before, after, name)),
      SRTT: delay(link.srtt_seconds),
      Queue: delay(link.queueing_delay_seconds),
      Wins: link.wins.toLocaleString(),
      ...(link.quota && { Quota: `${bytes(link.quota.used_bytes)} of ${bytes(link.quota.limit_bytes)}` }),
    });
    return element("article", `link-${number}`,
      element("header", "", element("h3", "", name), badge(condition, reasons)),
      ...reasons.map((reason) => element("p", `toned ${tone(condition, reasons)}`, reason)),
      figures, aside(link.addresses.join(", ")));
  });
}

/** @type {(bond: Bond, title?: string) => HTMLElement[]} */
export function bond({ up, mode, scheduler, subtunnels, forwards, backups, takes_new_flows }, title = "Bond") {
  const rows = subtunnels.map((one) => [one.link, badge(one.state), delay(one.srtt_seconds), percent(one.loss),
    rate(one.receive_bits_per_second), rate(one.send_bits_per_second), one.reason ?? ""]);
  return [
    element("header", "", element("h2", "", title), badge(up ? "up" : "down")),
    aside(`In ${mode} mode, with the scheduler ${scheduler}.${takes_new_flows ? " New flows take this hub." : ""}`),
    table(["Link", "State", "SRTT", "Loss", "Receiving", "Sending", "Reason"], rows, "No link reaches the hub."),
    ...forwards.map(({ protocol, port, to, refused }) =>
      element("p", refused ? "toned bad" : "", `The forward of ${protocol} port ${port} to ${to} is ${refused ? `refused: ${refused}` : "open"}.`)),
    ...backups.flatMap((backup, index) => bond(backup, `Backup hub ${index + 1}`)),
  ];
}

/** @type {(all: Host[]) => HTMLElement} */
export function hosts(all) {
  const rows = all.slice(0, MOST_HOSTS).map((host) => [host.address, rate(host.download_bits_per_second),
    rate(host.upload_bits_per_second), String(host.flows), bytes(host.download_bytes), bytes(host.upload_bytes),
    host.links.map((link) => link.interface).join(", ")]);
  return table(["Host", "Download", "Upload", "Flows", "Downloaded", "Uploaded", "Links"], rows, "No host has sent anything yet.");
}

/** @type {(found: Flow[]) => HTMLElement[]} */
export function flows(found) {
  const rows = found.map((flow) => [String(flow.protocol), flow.source, flow.destination, flow.wan, flow.translated,
    flow.state, bytes(flow.download_bytes), bytes(flow.upload_bytes), flow.rule ?? ""]);
  const titles = ["Protocol", "Source", "Destination", "Link", "Public address", "State", "Down", "Up", "Rule"];
  const more = found.length < MOST_FLOWS ? [] : [aside(`These are the first ${MOST_FLOWS}. Narrow the search to see others.`)];
  return [table(titles, rows, "No flow matches."), ...more];
}

/** @type {(explanation: Explanation) => HTMLElement[]} */
export function explanation({ outcome, reason, rule, rule_name, algorithm, remembered, links }) {
  const rows = links.map((link) => [link.interface, link.takes_part ? "yes" : `no: ${link.reason}`]);
  return [
    element("p", "", element("strong", "", outcome.replace("-", " ")), `: ${reason}`),
    facts({ Rule: String(rule_name ?? rule ?? "none"), Algorithm: algorithm ?? "none", Remembered: remembered ?? "none" }),
    table(["Link", "Takes part"], rows, ""),
  ];
}

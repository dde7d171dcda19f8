import { age, count, counted, el, name, styled } from "./dom.js";
import { plot } from "./plot.js";

// Queue, Generation and Shard are the objects of status.json.
/** @typedef {Record<string, any>} Queue */
/** @typedef {Record<string, any>} Generation */
/** @typedef {Record<string, any>} Shard */
/** @typedef {Map<string, string>} Colours Each member's colour. */

const MAX_TILES = 24;
const WORST_TILES = 6;
const SHOWN_KEYS = 5;
// A lag of this size fills a tile, unless another shard has more.
const FULL_LAG = 1000;
const FAULTS = ["no-consumers", "looping", "blocked", "unread"];
const REMEDIES = { "more-consumers": "Add consumers", "more-shards": "Add shards", "finer-key": "Use a finer key", "free-key": "Free the stuck key" };
const COUNTERS = {
  handovers: "hand-overs", lent: "lent", keyless: "keyless", late: "late", parked: "parked", dead_lettered: "dead-lettered",
  inlet_forwarded: "forwarded from the inlet", inlet_bypassed: "left to the inlet", overtaken: "overtaken by retention",
};

/** @param {HTMLElement} node @param {string} health */
function toned(node, health) {
  node.dataset.health = health;
  return node;
}

/** @param {Shard} shard @param {number} fullLag @param {Colours} colours @param {boolean} labelled */
function tile(shard, fullLag, colours, labelled) {
  const health = shard.health === "blocked" ? `blocked ${age(shard.blocked_seconds)}` : shard.health;
  const node = toned(el("div.shard"), shard.health);
  if (labelled) {
    node.append(
      el("div.row", el("span.soft", `shard ${shard.index}`), el("span.word", health)),
      el("div", el("b", count(shard.lag)), el("span.soft", shard.lag ? ` behind, ${age(shard.lag_seconds)}` : " behind")),
      el("div.soft", name(shard.holder ?? "no holder"), shard.role === "draining" && " (draining)"));
    if (shard.loans) node.append(el("div.soft", `lends to ${counted(shard.loans.length, "member")}`));
  }
  node.title = [
    `shard ${shard.index}: ${health}`, shard.name, `holder: ${shard.holder ?? "none"}`, `standbys: ${shard.standbys?.join(", ") ?? "none"}`,
    ...(shard.loans ?? []).map((loan) => `lent to ${loan.member}: ${count(loan.messages)}`),
    !labelled && `lag: ${count(shard.lag)}`,
  ].filter(Boolean).join("\n");
  return styled(node, { "--lag": `${Math.round(100 * shard.lag / fullLag)}%`, "--owner": colours.get(shard.holder) ?? "" });
}

/** @param {Generation} generation @param {boolean} old @param {Colours} colours */
function shardMap(generation, old, colours) {
  const { shards } = generation;
  const fullLag = Math.max(FULL_LAG, ...shards.map((shard) => shard.lag));
  const title = el("h3", `${old ? "Old generation" : "Generation"} ${generation.id} · ${counted(shards.length, `${generation.backend} shard`)} · key `,
    name(generation.key || "none"), generation.stream && el("span", " · super stream ", name(generation.stream)));
  if (shards.every((shard) => shard.health === "drained")) return el("div", title, el("p.soft", "Drained."));
  const tiles = (list, labelled) => el(labelled ? "div.map" : "div.map.dense", ...list.map((s) => tile(s, fullLag, colours, labelled)));
  if (shards.length <= MAX_TILES) return el("div", title, tiles(shards, true));
  const worst = shards.toSorted((a, b) => FAULTS.indexOf(b.health) - FAULTS.indexOf(a.health) || b.lag - a.lag);
  return el("div", title, tiles(shards, false), el("h3", "Worst shards"), tiles(worst.slice(0, WORST_TILES), true));
}

/** @param {Queue} queue */
function hotKeys(queue) {
  const rows = (queue.hot_keys ?? []).slice(0, SHOWN_KEYS).map((hot) => {
    const share = `${count(100 * hot.count / Math.max(queue.keyed_messages, hot.count, 1))}%`;
    return styled(el("div.key", el("code", name(hot.key)), el("span.soft", `shard ${hot.shard} · ${share}`)), { "--share": share });
  });
  return el("div", el("h3", "Hot keys"), ...rows, !rows.length && el("p.soft", "No keyed message was seen lately."));
}

/** @param {Queue} queue */
function stuckMessages({ stuck, stuck_messages }) {
  const row = (tag, cells) => el("tr", ...cells.map((cell) => el(tag, cell)));
  const text = (value) => (value ? name(value) : "–");
  return el("div.stuck", el("h3", `Stuck or failing messages (${count(stuck.length)} of ${count(stuck_messages)})`),
    el("table", row("th", ["Key", "Message id", "Shard", "State", "Consumer", "Pod", "Since first delivery", "Deliveries"]),
      ...stuck.map((m) => row("td", [
        text(m.key), text(m.message_id), `${m.shard}`, m.state, text(m.consumer), text(m.member), age(m.seconds), count(m.deliveries),
      ]))));
}

/** @param {{key?: string, since: string}} pause */
function pauseNote({ key, since }) {
  return el("p.note", el("span", el("b", "Paused"), ` since ${new Date(since).toLocaleString()}: `, key ? el("span", "the key ", name(key)) : "all deliveries"));
}

/** @param {Shard} side */
function sideNote({ key, from, lag, health }) {
  return el("p.note", el("span", el("b", "Set aside"), `: ${counted(lag, "message")} of the key `, name(key), `, from shard ${from} (${health})`));
}

/** @param {Queue} queue */
function layoutChange({ change }) {
  return el("div.note.change",
    el("b", `Changing layout: ${change.drained} of ${change.shards} old shards drained, ${counted(change.remaining, "message")} to go`),
    Object.assign(el("progress"), { max: Math.max(change.shards, 1), value: change.drained }),
    ...(change.blockers ?? []).map((blocker) => el("p", "Waiting: ", name(blocker))));
}

/** @param {{straight: number, via_inlet: number, remedy?: string}} inflow */
function inletShare({ straight, via_inlet, remedy }) {
  return el("p.soft", `${Math.ceil((100 * via_inlet) / (straight + via_inlet))}% of the last minute's messages took the inlet. `,
    remedy && el("span", "To send them straight to the shards, add to the publishers' policy: ", el("code", name(remedy))));
}

/** @param {Queue} queue @param {import("./plot.js").Sample[]} samples @param {Colours} colours */
export function queueCard(queue, samples, colours) {
  const { advice, generations } = queue;
  const rate = (key) => (samples.length ? `${count(samples.at(-1)[key])}/s` : "…");
  const figures = {
    published: rate("published"), settled: rate("settled"), lag: count(queue.lag), oldest: age(queue.lag_seconds),
    [`consumers, ${queue.idle_consumers} idle`]: count(queue.consumers), skew: queue.skew ? `${queue.skew.toFixed(1)}×` : "–",
  };
  const counters = Object.entries(COUNTERS).filter(([key]) => queue[key]).map(([key, label]) => `${label}: ${count(queue[key])}`);
  return el("section.card.queue",
    el("div.row", el("h2", name(queue.name)), toned(el("span.badge", queue.health), queue.health),
      el("span.soft", "vhost ", name(queue.vhost), queue.group && el("span", " · group ", name(queue.group)), ` · order ${queue.order}`)),
    el("div.figures", ...Object.entries(figures).map(([label, value]) => el("div", el("b", value), el("span.soft", label)))),
    queue.inlet_lag > 0 && el("p.soft", `Of the lag, ${count(queue.inlet_lag)} are in the inlet.`),
    ...(queue.pauses ?? []).map(pauseNote),
    ...(queue.set_aside ?? []).map(sideNote),
    queue.stuck && stuckMessages(queue),
    ...generations.map((generation, i) => shardMap(generation, i < generations.length - 1, colours)),
    queue.change && layoutChange(queue),
    el("div.panels", plot("Messages a second", samples, ["published", "settled"]), plot("Lag in messages", samples, ["lag"]), hotKeys(queue)),
    advice && el("div.note.advice", el("b", REMEDIES[advice.remedy] ?? advice.remedy), el("p", name(advice.reason)),
      advice.command && el("code", advice.command)),
    queue.inflow?.via_inlet > 0 && inletShare(queue.inflow),
    counters.length > 0 && el("p.soft", counters.join(" · ")));
}

import { counted, el, name, styled, update } from "./dom.js";
import { queueCard } from "./queue.js";

/** @typedef {Record<string, any>} Pool The document at status.json. */

const REFRESH_MS = 1000;
const TIMEOUT_MS = 8000;
const MAX_SAMPLES = 180;

// The address may hold a password, which fetch refuses.
const statusURL = new URL("status.json", location.origin + location.pathname);
// Some browsers send their login only when they are challenged for it.
if (new URLSearchParams(location.search).has("login")) statusURL.search = "login";

/** Each queue's latest counters and its samples. */
let histories = new Map();

/** @param {{vhost: string, name: string, group?: string}} queue */
const identity = (queue) => JSON.stringify([queue.vhost, queue.name, queue.group]);

/** @param {Pool} pool */
function record(pool) {
  const time = Date.parse(pool.time) / 1000;
  histories = new Map(pool.queues.map((queue) => {
    const last = histories.get(identity(queue));
    // The counters are sums, which jump when a member or a generation comes or goes.
    const sources = JSON.stringify([pool.members.map((m) => m.name), queue.generations.map((g) => g.id)]);
    const samples = last?.samples.slice(1 - MAX_SAMPLES) ?? [];
    if (last?.sources === sources && time > last.time) {
      const rate = (key) => Math.max(0, queue[key] - last.queue[key]) / (time - last.time);
      samples.push({ time, published: rate("published"), settled: rate("settled"), lag: queue.lag });
    }
    return [identity(queue), { time, sources, queue, samples }];
  }));
}

/** @param {Record<string, any>} member @param {string} colour */
function memberCard(member, colour) {
  const state = member.stopping ? "stopping" : !member.ready && "not ready";
  const facts = [counted(member.shards, "shard"), counted(member.consumers, "consumer"), counted(member.connections, "connection")];
  const card = el("div.card.member", el("div", el("i.dot"), el("b", name(member.name)), state && ` (${state})`), el("span.soft", facts.join(" · ")));
  card.title = `${member.address ?? ""} version ${member.version}`;
  return styled(card, { "--owner": colour });
}

/** @param {Record<string, any>} problem */
function problemNote(problem) {
  return el("div.note.problem",
    el("p", el("b", problem.code), problem.queue && el("span", " · ", name(problem.queue), " in vhost ", name(problem.vhost ?? "")),
      problem.members && el("span.soft", " · on ", name(problem.members.join(", ")))),
    el("p", name(problem.cause)), problem.remedy && el("p.soft", "Remedy: ", name(problem.remedy)));
}

/** @param {Pool} pool */
function render(pool) {
  // The hues run from teal to magenta, clear of the colours of ill health.
  const hue = (i) => 185 + 165 * i / Math.max(pool.members.length - 1, 1);
  const colours = new Map(pool.members.map((member, i) => [member.name, `oklch(${i % 2 ? 56 : 70}% 0.15 ${hue(i)})`]));
  update(document.getElementById("pool"), el("main",
    el("div.members", ...pool.members.map((member) => memberCard(member, colours.get(member.name)))),
    pool.hidden && el("p.note.hidden", pool.hidden, Object.assign(el("a", "Log in"), { href: "?login" })),
    ...pool.problems.map(problemNote),
    ...pool.queues.map((queue) => queueCard(queue, histories.get(identity(queue)).samples, colours)),
    !pool.queues.length && el("p.card.soft", "No queue is sharded yet. One appears when an app declares or consumes a name that a policy matches.")));
}

/** @param {string} text @param {boolean} stale */
function announce(text, stale) {
  document.body.classList.toggle("stale", stale);
  update(document.getElementById("state"), el("span", text));
}

async function refresh() {
  try {
    const response = await fetch(statusURL, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    // A refused login must not prompt again each second.
    if (response.status === 401 || response.status === 403) statusURL.search = "";
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const pool = await response.json();
    record(pool);
    render(pool);
    announce(`Live · ${counted(pool.members.length, "member")} · ${counted(pool.queues.length, "queue")}`, false);
  } catch (error) {
    announce(`Out of date: the sidecar does not answer (${error.message}). Retrying.`, true);
  }
  setTimeout(refresh, REFRESH_MS);
}

refresh();

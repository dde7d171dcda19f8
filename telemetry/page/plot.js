import { age, count, el } from "./dom.js";

/** @typedef {{time: number, published: number, settled: number, lag: number}} Sample */

const SVG = "http://www.w3.org/2000/svg";
const MIN_SECONDS = 10;

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {("published"|"settled"|"lag")[]} series
 */
export function plot(title, samples, series) {
  const peak = Math.max(1, ...samples.flatMap((sample) => series.map((key) => sample[key])));
  const step = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / step) * step;
  const end = samples.at(-1)?.time ?? 0;
  const span = Math.max(MIN_SECONDS, end - (samples[0]?.time ?? 0));

  const svg = document.createElementNS(SVG, "svg");
  const attributes = { class: "plot", viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": title };
  for (const [key, value] of Object.entries(attributes)) svg.setAttribute(key, value);
  for (const key of series) {
    const line = document.createElementNS(SVG, "polyline");
    line.setAttribute("class", key);
    line.setAttribute("points", samples.map((s) => `${1 - (end - s.time) / span},${1 - s[key] / top}`).join(" "));
    svg.append(line);
  }
  const legend = el("span.row", ...series.map((key) => el(`span.${key}`, el("i.dot"), key)));
  return el("div", el("h3", title), el("div.row.axis", el("span", count(top)), legend), svg,
    el("div.row.axis", el("span", `${age(span)} ago`), el("span", "now")));
}

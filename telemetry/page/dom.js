// Everything on the page is built here, and strings only ever become text nodes.

/**
 * @param {string} spec A tag and its classes, such as "div.card.member".
 * @param {...(Node|string|false|undefined)} children
 * @returns {HTMLElement}
 */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

/**
 * Shows users' text, with control characters and direction overrides spelled out.
 * @param {string} text
 */
export const name = (text) =>
  el("bdi", text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`));

/**
 * @param {HTMLElement} node
 * @param {Record<string, string>} variables CSS variables.
 */
export function styled(node, variables) {
  for (const [key, value] of Object.entries(variables)) node.style.setProperty(key, value);
  return node;
}

/**
 * Makes the children of shown look like those of wanted. Nodes that did not
 * change stay, so a selection or a tooltip survives the refresh.
 * @param {Element} shown
 * @param {Element} wanted
 */
export function update(shown, wanted) {
  const fresh = [...wanted.childNodes];
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
  fresh.forEach((node, i) => {
    const old = shown.childNodes[i];
    if (!old) shown.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, node);
    else old.replaceWith(node);
  });
}

export const count = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

/** @param {number} n @param {string} noun */
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function age(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

// Building elements. Strings only ever become text nodes, so nothing in the data can become markup.

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const compact = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function configure(node, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "class") node.classList.add(...compact([value]));
    else if (name === "style") Object.entries(value).forEach((entry) => node.style.setProperty(...entry));
    else node.setAttribute(name, value);
  }
  node.append(...compact(rest));
  return node;
}

/** `el("p.note", {title: "…"}, child, [children])`. The attributes are optional; empty children are dropped. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return configure(document.createElement(tag), classes, rest);
}

function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return configure(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function fill(node, ...children) {
  node.replaceChildren(...compact(children));
  return node;
}

/** Size a canvas in CSS pixels, at the screen's own resolution, and return its blank context. */
function sizedContext(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/** Scroll a box, and never the page around it, to a child that is out of sight. */
function reveal(box, child) {
  const outer = box.getBoundingClientRect();
  const inner = child.getBoundingClientRect();
  if (inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  box.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
}

// The small parts that every view is made of.

/** Select a head, and bring the top of its panel into sight if it is not. */
function openHead(head) {
  update({ view: "heads", head });
  const { top } = byId("panel").getBoundingClientRect();
  // scrollIntoView would scroll a notebook too.
  if (top < 0 || top > innerHeight - 160) scrollBy(0, top - 16);
}

/** The attributes that make an element a link to a head's panel. */
function linkTo(head) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openHead(head);
  };
  // In a notebook's frame a fragment would load the notebook itself.
  const target = window.top === window ? { href: `#${head.id}` } : { role: "link", tabindex: 0 };
  return { ...target, "data-head": head.id, onclick };
}

const headLink = (id) => el("a.head-link", linkTo(headsById.get(id)), id);

/** One of our own sentences, with its head ids as links and its `commands` as code. */
function linked(text) {
  const parts = text.split(/((?:(?:enc|dec|cross)\.)?L\d+H\d+|`[^`]+`)/);
  return parts.map((part) => {
    if (headsById.has(part)) return headLink(part);
    return /^`.+`$/.test(part) ? el("code", part.slice(1, -1)) : part;
  });
}

/** Buttons of which one is pressed. `options` are [value, label] pairs. */
function segmented(label, options, chosen, choose) {
  const buttons = options.map(([value, text]) => {
    const onclick = ({ currentTarget }) => {
      buttons.forEach((button) => button.setAttribute("aria-pressed", button === currentTarget));
      choose(value);
    };
    return el("button", { "aria-pressed": value === chosen, onclick }, text);
  });
  return el("div.segmented", { role: "group", "aria-label": label }, buttons);
}

const section = (title, note, ...body) =>
  el("section.block", el("header", el("h3", title), note && el("p.note", note)), body);

const details = (summary, ...body) => el("details", el("summary.note", summary), body);

const intro = (title, ...text) => el("header.intro", el("h2", title), el("p", text));

function table(header, rows) {
  const headerCell = (title) => el("th", { scope: "col" }, title);
  const cell = (content) => el("td", content);
  const row = (cells) => el("tr", cells.map(cell));
  const head = el("thead", el("tr", header.map(headerCell)));
  return el("div.table", el("table", head, el("tbody", rows.map(row))));
}

/** A bar from zero to `value`, on a scale from `least` to `most`, crossed by a tick for each entry of `ticks`. */
function gauge(value, { least = 0, most = 1, strong = true, ticks = {} } = {}) {
  const at = (point) => 100 * clamp((point - least) / (most - least || 1), 0, 1);
  const bar = { left: `${at(Math.min(value, 0))}%`, width: `${Math.abs(at(value) - at(0))}%` };
  return el(
    "span.gauge",
    el("span.bar", { class: [strong && "strong", value < 0 && "negative"], style: bar }),
    Object.entries(ticks).map(
      ([kind, point]) => point !== null && el("span.tick", { class: kind, style: { left: `${at(point)}%` } }),
    ),
  );
}

const tickKey = (kind, label) => el("span.tick-key", el("span.tick", { class: kind }), label);

const figureOf = (value, label, hint) => el("div.figure", { title: hint }, el("dt", label), el("dd", value));

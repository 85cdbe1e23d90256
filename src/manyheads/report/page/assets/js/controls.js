// The small parts that every view is made of.

/** Bring the top of the panel into sight if it is not. */
function revealPanel() {
  const { top } = byId("panel").getBoundingClientRect();
  // scrollIntoView would scroll a notebook too.
  if (top < 0 || top > innerHeight - 160) scrollBy(0, top - 16);
}

function openHead(head) {
  navigate({ view: "heads", head });
  revealPanel();
}

/** A link vanishes with the view that it is in, so the keyboard's focus goes on to the panel. */
function followLink(head) {
  followedLink = state.view === "heads" ? undefined : document.activeElement;
  openHead(head);
  byId("panel").focus({ preventScroll: true });
}

/** In a notebook's frame a fragment would load the notebook itself. */
const linkTarget = (head) => (framed ? ["role", "link"] : ["href", headAddress(head)]);

/** The attributes that make an element a link to a head's panel, or that call `follow` in its place. */
function linkTo(head, follow = followLink) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    hideTooltip();
    follow(head);
  };
  // Without an address, the browser would not treat Enter as a click.
  const onkeydown = (event) => event.key === "Enter" && onclick(event);
  const [name, value] = linkTarget(head);
  return { [name]: value, tabindex: 0, "data-head": head.id, onclick, onkeydown };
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

const quoted = (token) => el("bdi.quoted", tokenLabel(token));

/** Buttons that set a field of the state. `options` are [value, label] pairs, and null is the first. */
function segmented(label, field, options) {
  const button = ([value, text]) => el("button", { onclick: () => update({ [field]: value }) }, text);
  const buttons = options.map(button);
  watch([field], () => {
    const chosen = state[field] ?? options[0][0];
    options.forEach(([value], index) => buttons[index].setAttribute("aria-pressed", value === chosen));
  });
  return el("div.segmented", { role: "group", "aria-label": label }, buttons);
}

const clearFiltersButton = () =>
  el("button.text-button", { onclick: () => update({ role: null, query: "" }) }, "Clear the filter");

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

const figureOf = (value, label) => el("div.figure", el("dt", label), el("dd", value));

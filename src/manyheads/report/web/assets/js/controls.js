// The small parts that every view is made of.

/** Bring the top of the panel into sight if it is not. */
function revealPanel() {
  const { top } = byId("panel").getBoundingClientRect();
  // scrollIntoView would scroll a notebook too.
  if (top < 0 || top > innerHeight - 160) scrollBy(0, top - 16);
}

/** In a notebook's frame a fragment would load the notebook itself. */
const linkTarget = (changes) => (framed ? ["role", "link"] : ["href", addressAfter(changes)]);

/** The attributes that make an element a link to the page after these changes. A plain click calls `follow`. */
function linkAttributes(changes, follow = () => navigate(changes)) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    hideTooltip();
    follow();
  };
  // Without an address, the browser would not treat Enter as a click.
  const onkeydown = (event) => event.key === "Enter" && onclick(event);
  // A link that is copied or opened in another tab must hold the choices made since it was drawn.
  const refresh = ({ currentTarget }) => currentTarget.setAttribute(...linkTarget(changes));
  const [name, value] = linkTarget(changes);
  return { [name]: value, tabindex: 0, onclick, onkeydown, onpointerenter: refresh, onfocus: refresh };
}

const quoted = (token) => el("bdi.quoted", tokenLabel(token));

/** Buttons that set a field of the state. `options` are [value, label] pairs, and null is the first. */
function segmented(label, field, options) {
  const button = ([value, text]) => el("button", { onclick: () => navigate({ [field]: value }) }, text);
  const buttons = options.map(button);
  watch([field], () => {
    const chosen = state[field] ?? options[0][0];
    options.forEach(([value], index) => buttons[index].setAttribute("aria-pressed", value === chosen));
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

const figureOf = (value, label) => el("div.figure", el("dt", label), el("dd", value));

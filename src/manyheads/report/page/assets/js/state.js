// What the reader has chosen. Parts of the page watch the fields that they draw from.

const OPENING = {
  view: "heads",
  head: headsById.get(report.opening.head),
  text: report.opening.text,
  colour: null, // the map's first measure
  role: null,
};

const state = {
  ...OPENING,
  query: "",
  pinned: null, // a token's position
  hideFirst: false,
  theme: "light",
  width: 0,
};

const NARROWEST = 160;
const watchers = [];

/** Call `redraw` now, and whenever one of these fields changes. */
function watch(fields, redraw) {
  watchers.push({ fields, redraw });
  redraw();
}

/** The same for a part that fits itself to its view: it waits until that view is laid out and in sight. */
function whenShown(view, fields, redraw) {
  // A collapsed notebook cell has no width.
  const inSight = () => state.view === view && state.width >= NARROWEST;
  watch(["view", "width", ...fields], () => queueMicrotask(() => inSight() && redraw()));
}

function update(changes) {
  const changed = Object.keys(changes).filter((field) => state[field] !== changes[field]);
  const tokensChange =
    changed.includes("text") || (changes.head ?? state.head).layer.stack !== state.head.layer.stack;
  Object.assign(state, changes, tokensChange && { pinned: null });
  // Drawing a view for the first time adds watchers, which have then already drawn.
  for (const { fields, redraw } of [...watchers]) {
    if (fields.some((field) => changed.includes(field))) redraw();
  }
}

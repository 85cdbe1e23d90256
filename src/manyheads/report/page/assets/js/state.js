// What the reader has chosen. Parts of the page watch the fields that they draw from.

/** The choices that an address holds, as they are when the page opens. Null stands for the first on offer. */
const OPENING = {
  head: headsById.get(report.opening.head),
  view: "heads",
  text: report.opening.text,
  pinned: null, // a token's position
  hideFirst: false,
  colour: null,
  role: null,
  query: "",
  sort: null,
  order: null,
  port: "k",
  linkCount: 20,
  writing: null,
  context: report.cache.context,
  batch: 1,
  dtype: report.cache.dtype,
  design: report.cache.designs?.find((design) => design.current).name,
};

const state = {
  ...OPENING,
  cameFrom: null, // the name of the head or view to which Back returns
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

const changedFields = (changes) => Object.keys(changes).filter((field) => state[field] !== changes[field]);

/** A pin is a position, which means nothing among other tokens. */
function keepsTokens({ text = state.text, head = state.head }) {
  return text === state.text && head.layer.stack === state.head.layer.stack;
}

function update(wanted) {
  const changes = keepsTokens(wanted) ? wanted : { pinned: null, ...wanted };
  const changed = changedFields(changes);
  Object.assign(state, changes);
  // Drawing a view for the first time adds watchers, which have then already drawn.
  for (const { fields, redraw } of [...watchers]) {
    if (fields.some((field) => changed.includes(field))) redraw();
  }
}

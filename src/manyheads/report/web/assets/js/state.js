// What the reader has chosen. Parts of the page watch the fields that they draw from.

const state = {
  cameFrom: null, // {name, stepsAgo}: the place to which `backButton` returns
  theme: "light",
  width: 0,
};

/** What a page says of itself. `startPage` fills it in. */
const page = {};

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

function update(wanted) {
  const changes = { ...page.implied(wanted), ...wanted };
  const changed = changedFields(changes);
  Object.assign(state, changes);
  // Drawing a view for the first time adds watchers, which have then already drawn.
  for (const { fields, redraw } of [...watchers]) {
    if (fields.some((field) => changed.includes(field))) redraw();
  }
}

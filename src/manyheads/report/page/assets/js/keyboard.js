// Shortcuts. The list that the reader sees is in page.html.

const ARROW_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const stepText = (step) => update({ text: (state.text + step + report.texts.length) % report.texts.length });

const SHORTCUTS = {
  "/": () => byId("search").focus(),
  "?": () => byId("keys").togglePopover(),
  "[": () => stepText(-1),
  "]": () => stepText(1),
  b: () => state.cameFrom && goBack(),
  c: () => byId("share").togglePopover(),
  h: () => moveInMap(-1, 0),
  j: () => moveInMap(0, 1),
  k: () => moveInMap(0, -1),
  l: () => moveInMap(1, 0),
  t: switchTheme,
};

function actionOf({ key, target }) {
  if (target.matches("input:not([type=checkbox], [type=range]), select")) return undefined;
  if (key in ARROW_MOVES && target.closest("#map, .graph")) return () => moveInMap(...ARROW_MOVES[key]);
  return SHORTCUTS[key];
}

/** Escape undoes one thing at a time, the most passing first. */
function escape({ target }) {
  // The browser closes these itself.
  if (document.querySelector(":popover-open") || target.matches("select, input[type=number]")) return;
  hideTooltip();
  if (target === byId("search") && state.query) update({ query: "" });
  else if (state.view === "heads" && state.pinned !== null) update({ pinned: null });
  else if (state.query) update({ query: "" });
  else if (state.view === "heads" || state.view === "table") update({ role: null });
}

function startKeyboard() {
  document.addEventListener("keydown", (event) => {
    // AltGr, which many layouts need for brackets, arrives as Ctrl and Alt together.
    if (event.metaKey || event.ctrlKey !== event.altKey) return;
    if (event.key === "Escape") return escape(event);
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    hideTooltip();
    action();
  });
}

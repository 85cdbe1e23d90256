// Shortcuts. The list that the reader sees is in page.html.

const ARROW_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const stepText = (step) => update({ text: (state.text + step + report.texts.length) % report.texts.length });

const SHORTCUTS = {
  "/": () => byId("search").focus(),
  "?": () => byId("keys").togglePopover(),
  "[": () => stepText(-1),
  "]": () => stepText(1),
  h: () => moveInMap(-1, 0),
  j: () => moveInMap(0, 1),
  k: () => moveInMap(0, -1),
  l: () => moveInMap(1, 0),
  t: switchTheme,
};

function actionOf({ key, target }) {
  if (target.matches("input[type=search], input[type=number], select")) return undefined;
  if (key in ARROW_MOVES && target.closest("#map")) return () => moveInMap(...ARROW_MOVES[key]);
  if (key === "Enter" && target.matches("[role=link]"))
    return () => openHead(headsById.get(target.dataset.head));
  return SHORTCUTS[key];
}

function startKeyboard() {
  document.addEventListener("keydown", (event) => {
    // AltGr, which many layouts need for brackets, arrives as Ctrl and Alt together.
    if (event.metaKey || event.ctrlKey !== event.altKey) return;
    if (event.key === "Escape") update({ query: "", role: null, pinned: null });
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    hideTooltip();
    action();
  });
}

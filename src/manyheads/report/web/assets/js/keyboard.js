// Shortcuts. The list that the reader sees is in base.html, and in each page's `keys` block.

const ARROW_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const COMMON_SHORTCUTS = {
  "?": () => byId("keys").togglePopover(),
  b: goBack,
  c: () => byId("share").togglePopover(),
  t: switchTheme,
};

function actionOf({ key, target }) {
  if (target.matches("input:not([type=checkbox], [type=range]), select")) return undefined;
  const within = key in ARROW_MOVES && Object.keys(page.arrows).find((selector) => target.closest(selector));
  if (within) return () => page.arrows[within](...ARROW_MOVES[key]);
  return page.shortcuts[key] ?? COMMON_SHORTCUTS[key];
}

function pressEscape({ target }) {
  // The browser closes these itself.
  if (document.querySelector(":popover-open") || target.matches("select, input[type=number]")) return;
  hideTooltip();
  page.escape(target);
}

function startKeyboard() {
  document.addEventListener("keydown", (event) => {
    // AltGr, which many layouts need for brackets, arrives as Ctrl and Alt together.
    if (event.metaKey || event.ctrlKey !== event.altKey) return;
    if (event.key === "Escape") return pressEscape(event);
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    hideTooltip();
    action();
  });
}

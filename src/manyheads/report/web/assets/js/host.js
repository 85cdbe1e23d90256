// What the page takes from its surroundings: the theme and its width.

const notebookBody = window.frameElement?.ownerDocument.body;

/** JupyterLab and VS Code mark their theme on the notebook's body. */
function notebookTheme() {
  const { jpThemeLight, vscodeThemeKind } = notebookBody?.dataset ?? {};
  if (jpThemeLight) return jpThemeLight === "true" ? "light" : "dark";
  if (vscodeThemeKind) return vscodeThemeKind.includes("light") ? "light" : "dark";
  return null;
}

const switchTheme = () => update({ theme: state.theme === "dark" ? "light" : "dark" });

function followTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const follow = () => update({ theme: notebookTheme() ?? (dark.matches ? "dark" : "light") });
  follow();
  dark.addEventListener("change", follow);
  if (notebookBody) {
    const attributeFilter = ["data-jp-theme-light", "data-vscode-theme-kind"];
    new MutationObserver(follow).observe(notebookBody, { attributeFilter });
  }
  byId("theme").addEventListener("click", switchTheme);
  watch(["theme"], () => (document.documentElement.dataset.theme = state.theme));
}

function followWidth() {
  const measureWidth = () => update({ width: byId("views").clientWidth });
  measureWidth();
  addEventListener("resize", measureWidth);
}

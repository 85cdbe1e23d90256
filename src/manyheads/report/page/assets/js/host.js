// What the page shares with its surroundings: the address, the theme and its size.

const framed = window.top !== window;

function readAddress(views) {
  const fields = new URLSearchParams(location.hash.slice(1));
  const among = (name, known) => (known.includes(fields.get(name)) ? fields.get(name) : OPENING[name]);
  const text = Number(fields.get("text")) - 1;
  return {
    head: [...fields.keys()].map(findHead).find(Boolean) ?? OPENING.head,
    view: among("view", views),
    text: report.texts[text] ? text : OPENING.text,
    colour: among("colour", [...measures.keys()]),
    role: among("role", Object.keys(report.roles)),
  };
}

/** `#L5H5`, followed by whatever else differs from how the page opens. */
function address() {
  const fields = ["view", "text", "colour", "role"].filter((name) => state[name] !== OPENING[name]);
  const pairs = fields.map((name) => `${name}=${name === "text" ? state.text + 1 : state[name]}`);
  return `#${[state.head.id, ...pairs].join("&")}`;
}

function followAddress(views) {
  if (framed) return;
  update(readAddress(views));
  addEventListener("hashchange", () => update(readAddress(views)));
  let view = state.view;
  watch(Object.keys(OPENING), () => {
    const read = readAddress(views);
    // Back returns to the view before, not through every head that was passed on the way.
    if (Object.keys(read).some((name) => read[name] !== state[name])) {
      history[view === state.view ? "replaceState" : "pushState"](null, "", address());
    }
    view = state.view;
  });
}

/** JupyterLab and VS Code mark their theme on the notebook's body. */
function notebookTheme() {
  const { jpThemeLight, vscodeThemeKind } = window.frameElement?.ownerDocument.body.dataset ?? {};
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
  byId("theme").addEventListener("click", switchTheme);
  watch(["theme"], () => (document.documentElement.dataset.theme = state.theme));
}

function followWidth() {
  const measureWidth = () => update({ width: byId("views").clientWidth });
  measureWidth();
  addEventListener("resize", measureWidth);
}

// The report's own keys. The list that the reader sees is in page.html.

const stepText = (step) =>
  report.texts.length && update({ text: (state.text + step + report.texts.length) % report.texts.length });

const KEYS = {
  shortcuts: {
    "/": () => byId("search").focus(),
    "[": () => stepText(-1),
    "]": () => stepText(1),
    h: () => moveInMap(-1, 0),
    j: () => moveInMap(0, 1),
    k: () => moveInMap(0, -1),
    l: () => moveInMap(1, 0),
  },
  arrows: { "#map, .graph": moveInMap },
  /** Escape undoes one thing at a time, the most passing first. */
  escape(target) {
    if (target === byId("search") && state.query) update({ query: "" });
    else if (state.view === "heads" && state.pinned !== null) update({ pinned: null });
    else if (state.query) update({ query: "" });
    else if (state.view === "heads" || state.view === "table") update({ role: null });
  },
};

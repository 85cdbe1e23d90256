// One head on one text, as a sentence, as lines and as a heatmap. All three follow the same token.

function patternControls() {
  const option = ({ text }, value) => el("option", { value, dir: "auto" }, [...text].slice(0, 120).join(""));
  const select = el(
    "select",
    { id: "text", "aria-label": "Text", onchange: () => navigate({ text: Number(select.value) }) },
    report.texts.map(option),
  );
  const box = el("input", { type: "checkbox", onchange: () => navigate({ hideFirst: box.checked }) });
  const key = el("div");
  watch(["text"], () => (select.value = state.text));
  watch(["hideFirst"], () => (box.checked = state.hideFirst));
  watch(["theme"], () => fill(key, colourKey(["0", "25%", "100%"])));
  const title = "Many heads rest on the first token. This leaves those weights out, and rescales nothing.";
  return el(
    "div.pattern-controls",
    report.texts.length > 1 ? select : el("h3", "Pattern"),
    el("label.check", { title }, box, "Hide first token"),
    report.medium !== "images" && key,
  );
}

function patternView() {
  const body = el("div.pattern");
  let views = [];
  let pointed = null;
  let shown;

  function show() {
    const query = pointed ?? state.pinned;
    // A pin can outlive its text for as long as the next one takes to inflate.
    if (query === shown || query >= body.dataset.queries) return;
    shown = query;
    views.forEach((view) => view.show(query));
  }

  const indexOf = ({ target }) => {
    const index = target.closest("[data-index]")?.dataset.index;
    return index === undefined ? null : Number(index);
  };
  const pointing = {
    point(query) {
      pointed = query;
      show();
    },
    pin: (query) => update({ pinned: state.pinned === query ? null : query }),
    atTokens: {
      // A finger cannot hover, and would leave its last token pointed at.
      onpointerover: (event) => event.pointerType !== "touch" && pointing.point(indexOf(event)),
      onpointerleave: () => pointing.point(null),
      onclick: (event) => pointing.pin(indexOf(event)),
    },
  };
  watch(["pinned"], () => pointing.point(null));

  function draw(pattern) {
    const width = body.clientWidth;
    const beside = width >= 540;
    const linesWidth = beside ? Math.round(width * (width < 700 ? 0.37 : 0.4)) : width;
    const heatmapWidth = beside ? width - linesWidth - 22 : width;
    const side = clamp(heatmapWidth, 420, 480);
    const hadFocus = body.contains(document.activeElement);
    const scrolled = body.querySelector(".lines")?.scrollTop ?? 0;
    if (pattern.media) {
      views = [(pattern.media.picture ? imageView : soundView)(pattern, pointing, width)];
    } else {
      views = [
        sentenceView(pattern, pointing),
        linesView(pattern, pointing, linesWidth, side - 24),
        heatmapView(pattern, pointing, heatmapWidth, side),
      ];
    }
    const [sentence, ...plots] = views.map((view) => view.node);
    body.classList.toggle("first-hidden", state.hideFirst);
    fill(body, sentence, el("div.plots", plots)).dataset.queries = pattern.queries.length;
    body.querySelector(".lines")?.scrollTo({ top: scrolled });
    if (hadFocus) body.querySelector(".queries").focus({ preventScroll: true });
    shown = undefined;
    pointing.point(null);
  }
  return { node: el("section.block", patternControls(), body), draw };
}

// One head on one text, as a sentence, as lines and as a heatmap. All three follow the same token.

/** What the box beside a pattern hides, in the reader's words. */
function sinksName({ head, keys, sinks, media }) {
  if (media) return "the padding";
  if (head.layer.causal && sinks.length === 1) return "the first token";
  const names = [...new Set(sinks.map((key) => keys[key].trim()))];
  return names.length <= 2 ? names.join(" and ") : "special tokens";
}

function patternControls() {
  const option = ({ text }, value) => el("option", { value, dir: "auto" }, [...text].slice(0, 120).join(""));
  const select = el(
    "select",
    { id: "text", "aria-label": "Text", onchange: () => navigate({ text: Number(select.value) }) },
    report.texts.map(option),
  );
  const box = el("input", { type: "checkbox", onchange: () => navigate({ hideSinks: box.checked }) });
  const key = el("div");
  watch(["text"], () => (select.value = state.text));
  watch(["hideSinks"], () => (box.checked = state.hideSinks));
  const title = "Many heads rest here. This leaves those weights out, and rescales nothing.";
  const label = el("span");
  const check = el("label.check", { title }, box, label);
  function draw(pattern) {
    check.hidden = !pattern.sinks.length;
    fill(label, "Hide ", el("bdi", sinksName(pattern)));
    // An image has a key of its own, whose scale follows the query.
    fill(key, !pattern.media?.picture && colourKey(["0", "25%", "100%"]));
  }
  const chooser = report.texts.length > 1 ? select : el("h3", "Pattern");
  return { node: el("div.pattern-controls", chooser, check, key), draw };
}

/** In place of the patterns, where a vision or speech model's page was given nothing to show. */
function missingPattern() {
  const [one, flag] = report.medium === "images" ? ["an image", "--image"] : ["a recording", "--audio"];
  const advice = `This page holds none of the ${report.medium} that ${report.medium === "images" ? "were" : "was"} measured. To see where a head looks, run \`inspect\` with \`${flag} FILE\` for ${one} of your choice, or with \`--show-data\`.`;
  return section("Pattern", null, el("p.note", { id: "no-pattern" }, linked(advice)));
}

function patternView() {
  const controls = patternControls();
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
    controls.draw(pattern);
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
    fill(body, sentence, el("div.plots", plots)).dataset.queries = pattern.queries.length;
    body.querySelector(".lines")?.scrollTo({ top: scrolled });
    if (hadFocus) body.querySelector(".queries").focus({ preventScroll: true });
    shown = undefined;
    pointing.point(null);
  }
  return { node: el("section.block", controls.node, body), draw };
}

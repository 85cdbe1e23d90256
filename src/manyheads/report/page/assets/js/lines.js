// A pattern as lines from each token to those that it looks at.
// A long text scrolls, and only the lines that start in sight are drawn.

const FAINTEST_LINE = 36; // a weight of 0.02
const LINE_SHADES = 16;

function linesView(pattern, pointing, width, tallest) {
  const count = Math.max(pattern.queries.length, pattern.keys.length);
  const rowHeight = clamp(Math.floor(tallest / count), 13, 27);
  // A few rows too many are better shown than scrolled.
  const height = count * rowHeight <= 1.4 * tallest ? count * rowHeight : tallest;
  const labelWidth = clamp(Math.round(width * 0.29), 64, rowHeight > 14 ? 104 : 92);
  const span = width - 2 * labelWidth - (count * rowHeight > height ? 14 : 0);

  // The shorter side of cross-attention is centred on the longer, unless it would then scroll out of sight.
  const inset = (tokens) => Math.max(0, (height - tokens.length * rowHeight) / 2);
  const column = (tokens, side, attributes) =>
    el(
      `div.${side}`,
      { style: { "padding-top": `${inset(tokens)}px` }, ...attributes },
      tokens.map((token, index) => el("bdi", { "data-index": index }, tokenLabel(token))),
    );
  const queries = column(pattern.queries, "queries", pointing.atTokens);
  const keys = column(pattern.keys, "keys");
  [...keys.children].forEach((label, key) => label.classList.toggle("hidden-key", pattern.hides(key)));
  const canvas = el("canvas", { role: "img", "aria-label": `Lines of attention of ${pattern.head.id}` });
  const style = { height: `${height}px`, "--row": `${rowHeight}px` };
  const box = el("div.lines", { style, onscroll: () => draw() }, queries, canvas, keys);
  const context = sizedContext(canvas, span, height);
  const colour = themeColour("accent");
  let focus = null;

  /** The lines of these queries, as one path for each shade: a stroke for each line would be far slower. */
  function pathsOf(chosen, everywhere) {
    const [left, right] = [pattern.queries, pattern.keys].map(
      (tokens) => inset(tokens) + rowHeight / 2 - box.scrollTop,
    );
    const paths = range(LINE_SHADES).map(() => new Path2D());
    const inSight = (y) => y >= 0 && y <= height;
    for (const query of chosen) {
      const [levels, from] = [pattern.row(query), left + query * rowHeight];
      if (!everywhere && !inSight(from)) continue;
      for (let key = 0; key < levels.length; key++) {
        if (levels[key] < FAINTEST_LINE) continue;
        const path = paths[Math.min(Math.floor(weightOf(levels[key]) * LINE_SHADES), LINE_SHADES - 1)];
        path.moveTo(0, from);
        path.lineTo(span, right + key * rowHeight);
      }
    }
    return paths;
  }

  function stroke(paths, opacity, thickness) {
    paths.forEach((path, step) => {
      const weight = (step + 0.75) / LINE_SHADES;
      context.globalAlpha = Math.min(1, opacity * weight ** 0.8);
      context.lineWidth = thickness * (0.6 + 0.6 * weight);
      context.stroke(path);
    });
  }

  function draw() {
    context.clearRect(0, 0, span, height);
    context.strokeStyle = colour;
    stroke(pathsOf(range(pattern.queries.length), false), focus === null ? 0.85 : 0.26, 1.3);
    if (focus !== null) stroke(pathsOf([focus], true), 2, 2.4);
  }

  function show(query) {
    queries.children[focus ?? -1]?.classList.remove("focus");
    focus = query;
    const levels = query === null ? [] : pattern.row(query);
    [...keys.children].forEach((label, key) =>
      label.classList.toggle("target", weightOf(levels[key]) >= 0.1),
    );
    if (query !== null) {
      queries.children[query].classList.add("focus");
      if (!box.matches(":hover")) reveal(box, queries.children[query]);
    }
    draw();
  }

  const caption = el(
    "figcaption",
    el("span", pattern.head.layer.stack === "cross" ? "To predict" : "Token"),
    el("span", "looks at"),
  );
  return {
    node: el(
      "figure.lines-figure",
      { style: { width: `${width}px`, "--label": `${labelWidth}px` } },
      caption,
      box,
    ),
    show,
  };
}

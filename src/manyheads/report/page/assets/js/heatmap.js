// A pattern as a grid, with a row for each query and a column for each key.

const SMALLEST_LABELLED_CELL = 7.5;
const LARGEST_CELL = 34;

/** Every token where there is room, and otherwise some round positions. */
function axisLabels(tokens, cell, side, hides = () => false) {
  const labelled = cell >= SMALLEST_LABELLED_CELL;
  const step = labelled ? 1 : [5, 10, 20, 50, 100, 200, 500].find((step) => step * cell >= 40);
  return el(
    `div.${side}`,
    { class: !labelled && "positions" },
    tokens.map((token, index) => {
      const style = { "--at": `${(index + 0.5) * cell}px` };
      const attributes = { "data-index": index, class: hides(index) && "hidden-key", style };
      return index % step === 0 && el("span", attributes, el("bdi", labelled ? tokenLabel(token) : index));
    }),
  );
}

function heatmapView(pattern, pointing, width, tallest) {
  const [rows, columns] = [pattern.queries.length, pattern.keys.length];
  const cellWith = (margin) =>
    Math.min(LARGEST_CELL, (width - margin - 12) / columns, (tallest - margin) / rows);
  const labelMargin = width < 420 ? 52 : 70;
  const labelled = cellWith(labelMargin) >= SMALLEST_LABELLED_CELL;
  const margin = labelled ? labelMargin : 34;
  const cell = labelled ? cellWith(margin) : Math.min(cellWith(margin), SMALLEST_LABELLED_CELL - 0.1);

  const cellAt = (event) => {
    const { left, top } = canvas.getBoundingClientRect();
    const along = (offset, count) => clamp(Math.floor(offset / cell), 0, count - 1);
    return [along(event.clientY - top, rows), along(event.clientX - left, columns)];
  };
  const onpointermove = (event) => {
    const [query, key] = cellAt(event);
    const named = (tokens, index) => [quoted(tokens[index]), el("span.note", ` ${index} `)];
    let weight = percent(weightOf(pattern.row(query)[key]));
    if (pattern.head.layer.causal && key > query) weight = "Not yet seen";
    if (pattern.hides(key)) weight = "Hidden";
    const predicting = pattern.head.layer.stack === "cross" && "To predict ";
    pointing.point(query);
    showTooltip(
      event,
      el("strong", weight),
      el("p", predicting, named(pattern.queries, query), "→ ", named(pattern.keys, key)),
    );
  };
  const canvas = el("canvas", {
    role: "img",
    "aria-label": `Attention of ${pattern.head.id}, ${rows} queries by ${columns} keys`,
    onpointermove,
    onpointerleave: () => {
      pointing.point(null);
      hideTooltip();
    },
    onclick: (event) => pointing.pin(cellAt(event)[0]),
  });
  paintPattern(canvas, pattern, Math.max(1, columns * cell), Math.max(1, rows * cell));

  const rowLabels = configure(axisLabels(pattern.queries, cell, "rows"), [], [pointing.atTokens]);
  const band = el("div.band");
  const style = { "--cell": `${cell}px`, "--margin": `${margin}px` };
  const plot = el(
    "div.heatmap",
    { style },
    axisLabels(pattern.keys, cell, "columns", pattern.hides),
    rowLabels,
    canvas,
    band,
  );

  function show(query) {
    band.hidden = query === null;
    band.style.top = `${query * cell}px`;
    for (const label of rowLabels.children)
      label.classList.toggle("focus", Number(label.dataset.index) === query);
  }
  const caption =
    pattern.head.layer.stack === "cross" &&
    el("figcaption", "Each row is named by the token that the decoder predicts there.");
  return { node: el("figure.heatmap-figure", { style: { width: `${width}px` } }, plot, caption), show };
}

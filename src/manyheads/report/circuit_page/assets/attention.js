// Where the selected head looks, on a few of the prompts that the circuit was tested on.

const LABEL_ROOM = 64;

/** The head's weights on the chosen text. A long text has rows for its last queries only. */
function currentPattern() {
  const { tokens } = data.texts[state.text];
  const levels = patterns[state.text];
  const rows = levels.length / data.circuit.heads.length / tokens.length;
  const first = tokens.length - rows;
  const firstRow = data.circuit.heads.indexOf(state.node) * rows - first;
  const weight = (query, key) => levels[(firstRow + query) * tokens.length + key] / 255;
  return { tokens, first, rows, weight, query: clamp(state.query ?? Infinity, first, tokens.length - 1) };
}

function moveAlongPrompt(across) {
  const { tokens, first, query } = currentPattern();
  update({ query: clamp(query + across, first, tokens.length - 1) });
}

function heatmap({ tokens, first, rows, weight, query }, width) {
  const cell = Math.min(22, (width - LABEL_ROOM) / tokens.length);
  const rowHeight = Math.max(cell, 4);
  const canvas = el("canvas", { role: "img", "aria-label": "The attention of each token, by row, to those before it" });
  const labelled = cell >= 9;
  const context = sizedContext(canvas, width, rows * rowHeight + (labelled ? LABEL_ROOM : 0));
  for (const row of range(rows)) {
    for (const key of range(first + row + 1)) {
      context.fillStyle = cssColour(shade(weight(first + row, key)));
      context.fillRect(LABEL_ROOM + key * cell, row * rowHeight, cell + 0.5, rowHeight + 0.5);
    }
  }
  context.strokeStyle = themeColour("highlight");
  context.strokeRect(LABEL_ROOM, (query - first) * rowHeight + 0.5, (query + 1) * cell - 0.5, rowHeight - 1);
  if (labelled) {
    Object.assign(context, { fillStyle: themeColour("muted"), font: "11px system-ui", textAlign: "right" });
    context.textBaseline = "middle";
    const write = (token, x, y) => context.fillText(tokenLabel(token), x, y, LABEL_ROOM - 6);
    range(rows).forEach((row) => write(tokens[first + row], LABEL_ROOM - 5, (row + 0.5) * rowHeight));
    context.rotate(-Math.PI / 2);
    tokens.forEach((token, key) => write(token, -rows * rowHeight - 5, LABEL_ROOM + (key + 0.5) * cell));
  }
  canvas.addEventListener("click", ({ offsetY }) => {
    update({ query: first + clamp(Math.floor(offsetY / rowHeight), 0, rows - 1) });
  });
  return canvas;
}

function promptMenu() {
  const option = ({ tokens, corrupted }, index) =>
    el(
      "option",
      { value: index, selected: index === state.text ? "" : null },
      `${corrupted ? "Corrupted: " : ""}${tokens.join("").replace(data.start_token ?? "", "").slice(-120)}`,
    );
  const onchange = ({ target }) => update({ text: Number(target.value) });
  return el("select", { id: "prompt", "aria-label": "Prompt", onchange }, data.texts.map(option));
}

function attentionSection(width) {
  const pattern = currentPattern();
  const { tokens, first, query } = pattern;
  const weights = tokens.map((_, key) => pattern.weight(query, key));
  const top = weights.indexOf(Math.max(...weights));
  const { spans, node: run } = tokenRun(tokens, "The prompt; the arrow keys choose a token");
  Object.assign(run, { id: "tokens", tabIndex: 0 });
  spans.forEach((span, position) => {
    const onclick = position < first ? null : () => update({ query: position });
    configure(span, position === query ? ["focus"] : [], [{ style: shadedStyle(weights[position]), onclick }]);
  });
  const readout = [quoted(tokens[query]), " looks most at ", quoted(tokens[top]), ` (${fixed(weights[top])}).`];
  return section(
    "Attention",
    "Choose a token to see where it looks",
    promptMenu(),
    run,
    el("p.note", { id: "readout" }, readout),
    heatmap(pattern, width),
  );
}

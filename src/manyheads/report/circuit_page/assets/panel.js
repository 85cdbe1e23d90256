// The selected node: its effects, its attention on the prompts, and its edges.

const LISTED_EDGES = 8;
const LABEL_ROOM = 64;

/** The head's weights on the chosen text, by query. A long text has rows for its last queries only. */
function patternOf(node, text) {
  const levels = Uint8Array.from(atob(text.patterns[node]), (character) => character.charCodeAt(0));
  const keys = text.tokens.length;
  const first = keys - levels.length / keys;
  return { first, keys, weight: (query, key) => levels[(query - first) * keys + key] / 255 };
}

function heatmap(text, pattern, query, width, choose) {
  const rows = pattern.keys - pattern.first;
  const cell = Math.min(22, (width - LABEL_ROOM) / pattern.keys);
  const rowHeight = Math.max(cell, 4);
  const canvas = el("canvas", { role: "img", "aria-label": "The attention of each token, by row, to those before it" });
  const labelled = cell >= 9;
  const context = sizedContext(canvas, width, rows * rowHeight + (labelled ? LABEL_ROOM : 0));
  for (const row of range(rows)) {
    for (const key of range(pattern.first + row + 1)) {
      context.fillStyle = cssColour(shade(pattern.weight(pattern.first + row, key)));
      context.fillRect(LABEL_ROOM + key * cell, row * rowHeight, cell + 0.5, rowHeight + 0.5);
    }
  }
  context.strokeStyle = themeColour("highlight");
  context.strokeRect(LABEL_ROOM, (query - pattern.first) * rowHeight + 0.5, (query + 1) * cell - 0.5, rowHeight - 1);
  if (labelled) {
    Object.assign(context, { fillStyle: themeColour("muted"), font: "11px system-ui", textAlign: "right" });
    context.textBaseline = "middle";
    const write = (token, x, y) => context.fillText(tokenLabel(token), x, y, LABEL_ROOM - 6);
    range(rows).forEach((row) => write(text.tokens[pattern.first + row], LABEL_ROOM - 5, (row + 0.5) * rowHeight));
    context.rotate(-Math.PI / 2);
    text.tokens.forEach((token, key) => write(token, -rows * rowHeight - 5, LABEL_ROOM + (key + 0.5) * cell));
  }
  canvas.addEventListener("click", (event) => {
    choose(pattern.first + clamp(Math.floor(event.offsetY / rowHeight), 0, rows - 1));
  });
  return canvas;
}

function attention(node, width) {
  const text = data.texts[state.text];
  const pattern = patternOf(node, text);
  const query = clamp(state.query ?? Infinity, pattern.first, pattern.keys - 1);
  const weights = range(pattern.keys).map((key) => pattern.weight(query, key));
  const top = weights.indexOf(Math.max(...weights));
  const redraw = (changes, selector) => {
    adjust(changes);
    drawPanel();
    drawGraph();
    byId("panel").querySelector(selector).focus({ preventScroll: true });
  };
  const choose = (position) => redraw({ query: position }, '[aria-pressed="true"]');
  const options = data.texts.map((other, index) =>
    el(
      "option",
      { value: index, selected: index === state.text ? "" : null },
      `${other.corrupted ? "Corrupted: " : ""}${other.tokens.join("").slice(-120)}`,
    ),
  );
  const tokens = text.tokens.map((token, position) =>
    el(
      "button",
      {
        style: shadedStyle(weights[position]),
        title: fixed(weights[position]),
        disabled: position < pattern.first ? "" : null,
        "aria-pressed": String(position === query),
        onclick: () => choose(position),
      },
      token,
    ),
  );
  const quoted = (position) => el("b", el("bdi", tokenLabel(text.tokens[position])));
  const onchange = (event) => redraw({ text: Number(event.target.value), query: null }, "select");
  return [
    el("h3", "Attention"),
    el("select", { "aria-label": "Prompt", onchange }, options),
    el("p.tokens", { dir: "auto" }, tokens),
    el(
      "p.note",
      { id: "readout" },
      [quoted(query), " looks most at ", quoted(top), ` (${fixed(weights[top])}). Choose a token to see where it looks.`],
    ),
    heatmap(text, pattern, query, width, choose),
  ];
}

function edgeTable(title, edges, end) {
  if (!edges.length) return null;
  const rows = edges
    .slice(0, LISTED_EDGES)
    .map((edge) =>
      el(
        "tr",
        el("td", el("a.head-link", { href: address({ node: edge[end] }) }, edge[end])),
        el("td", { q: "query", k: "key", v: "value" }[edge.input] ?? ""),
        el(`td.${signClass(edge.score)}`, signed(edge.score, 3)),
      ),
    );
  const more = edges.length > rows.length ? ` (the strongest ${rows.length} of ${whole(edges.length)})` : "";
  const header = el("tr.note", ["Node", "Input", "Score"].map((name) => el("th", name)));
  return [el("h3", title, el("span.note", more)), el("table", header, rows)];
}

function drawPanel() {
  const { node } = state;
  const panel = byId("panel");
  const effects = data.effects[node];
  const rank = data.circuit.heads.indexOf(node) + 1;
  const effect = (kind, name) =>
    effects?.[`${kind}_effect`] == null ? "" : `${name} ${withError(effects[`${kind}_effect`], effects[`${kind}_error`])}. `;
  fill(
    panel,
    state.unknown && el("p.hinders", `This circuit has no node ${state.unknown}, so ${node} is shown.`),
    el("h2", node),
    el(
      "p.note",
      rank ? `Number ${rank} of ${counted(data.circuit.heads.length, "head")} by strength. ` : "",
      effect("direct", "Direct effect"),
      effect("patch", "Patch effect"),
    ),
    isHead(node) && attention(node, panel.clientWidth - 40),
    edgeTable("Reads from", data.edges.filter((edge) => edge.to === node), "from"),
    edgeTable("Writes to", data.edges.filter((edge) => edge.from === node), "to"),
  );
  byId("go-to").value = node;
}

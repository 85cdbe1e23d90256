// The selected node: its effects, its attention on the prompts, and its edges.

const panel = byId("panel");
const LISTED_AT_FIRST = 8;

/** All the node's edges in the kept circuit, also those that are not drawn. */
function edgeSection(title, own, other) {
  const edges = data.edges.filter((edge) => edge[own] === state.node);
  if (!edges.length) return null;
  const row = (edge) => [
    el("a.head-link", linkAttributes({ node: edge[other] }), edge[other]),
    INPUT_NAMES[edge.input] ?? "",
    el("span", { class: signClass(edge.score) }, signed(edge.score, 3)),
  ];
  const listed = state.listsAll ? edges : edges.slice(0, LISTED_AT_FIRST);
  const toggle = el(
    "button.text-button",
    { id: `list-${own}`, onclick: () => update({ listsAll: !state.listsAll }) },
    state.listsAll ? "Show fewer" : `Show all ${whole(edges.length)}`,
  );
  const rows = table(["Node", "Input", "Score"], listed.map(row));
  return section(title, counted(edges.length, "edge"), rows, edges.length > LISTED_AT_FIRST && toggle);
}

function drawPanel() {
  const { node } = state;
  const focused = panel.contains(document.activeElement) ? document.activeElement.id : null;
  const rank = data.circuit.heads.indexOf(node) + 1;
  const standing = [
    rank > 0 && `Number ${rank} of ${counted(data.circuit.heads.length, "head")} by strength. `,
    !(node in currentLayout().nodes) && `None of its edges is among the ${whole(state.edges)} that are drawn.`,
  ];
  const effects = Object.entries(data.effects[node] ?? {}).map(([kind, effect]) =>
    figureOf(withError(...effect), `${capitalised(kind)} effect`),
  );
  fill(
    panel,
    el("header.panel-header", el("h2", node), el("div.panel-actions", backButton()), el("p.note", standing)),
    el("dl.figures", effects),
    isHead(node) && attentionSection(panel.clientWidth - 24),
    edgeSection("Reads from", "to", "from"),
    edgeSection("Writes to", "from", "to"),
  );
  // A control that was drawn anew keeps the focus. After a link, it goes to the panel itself.
  if (focused !== null) (byId(focused) ?? panel).focus({ preventScroll: true });
}

// The graph: one row for each sublayer that has a drawn edge, from the embedding at the bottom to the logits at the top.

const NODE = { width: 54, height: 22, gap: 6, row: 44 };
const PORTS = { q: -0.3, k: 0, v: 0.3 };

/** Each node's centre. A row that is too long for the page is folded. */
function layOut(nodes, width) {
  const perRow = Math.max(2, Math.floor(width / (NODE.width + NODE.gap)));
  const ordered = nodes.toSorted((a, b) => depthOf(b) - depthOf(a) || a.localeCompare(b, "en", { numeric: true }));
  const rows = [...groupBy(ordered, depthOf).values()].flatMap((group) =>
    range(Math.ceil(group.length / perRow)).map((index) => group.slice(index * perRow, (index + 1) * perRow)),
  );
  const centres = new Map();
  rows.forEach((row, level) => {
    const slot = width / row.length;
    // Rows are staggered, so that an edge seldom runs behind the nodes between its ends.
    const isEnd = level === 0 || level === rows.length - 1;
    const shift = isEnd ? 0 : (((level * 0.382) % 1) - 0.5) * 0.8 * (slot - NODE.width - NODE.gap);
    row.forEach((node, index) => centres.set(node, { x: slot * (index + 0.5) + shift, y: NODE.row * (level + 0.5) }));
  });
  return { centres, height: NODE.row * rows.length };
}

function edgeShape(edge, centres) {
  const [from, to] = [centres.get(edge.from), centres.get(edge.to)];
  const start = from.y - NODE.height / 2;
  const end = to.y + NODE.height / 2;
  const x = to.x + NODE.width * (PORTS[edge.input] ?? 0);
  const bend = Math.min((start - end) / 2, NODE.row);
  const share = Math.abs(edge.score / data.edges[0].score) || 0;
  return svg(
    `path.edge.${signClass(edge.score)}`,
    {
      class: edge.from === state.node || edge.to === state.node ? "near" : null,
      d: `M${from.x} ${start}C${from.x} ${start - bend} ${x} ${end + bend} ${x} ${end}`,
      "stroke-width": 0.4 + 6 * Math.sqrt(share),
    },
    svg("title", `${edge.from} → ${edge.to}${edge.input ? ` (${edge.input})` : ""}: ${signed(edge.score, 3)}`),
  );
}

function nodeShape(node, { x, y }) {
  const box = { x: x - NODE.width / 2, y: y - NODE.height / 2, width: NODE.width, height: NODE.height };
  return svg(
    "a.node",
    {
      class: isHead(node) ? null : "plain",
      href: address({ node }),
      "data-node": node,
      "aria-current": String(node === state.node),
    },
    svg("rect", { ...box, rx: isHead(node) ? NODE.height / 2 : 3 }),
    svg("text", { x, y }, node),
  );
}

function drawGraph() {
  const graph = byId("graph");
  const focused = graph.contains(document.activeElement) ? document.activeElement.dataset.node : null;
  const strongest = data.edges.slice(0, state.drawn);
  const nodes = [...new Set([...nodesOf(strongest), state.node, "embed", "logits"])];
  const { centres, height } = layOut(nodes, graph.clientWidth);
  // The selected node shows its weaker edges too, as far as their other ends are drawn.
  const weaker = data.edges
    .slice(state.drawn)
    .filter((edge) => [edge.from, edge.to].includes(state.node) && centres.has(edge.from) && centres.has(edge.to));
  graph.setAttribute("height", height);
  fill(
    graph,
    [...strongest, ...weaker].reverse().map((edge) => edgeShape(edge, centres)),
    [...centres].map(([node, centre]) => nodeShape(node, centre)),
  );
  if (focused) graph.querySelector(`[data-node="${focused}"]`)?.focus();
  byId("drawn").value = state.drawn;
  byId("drawn-count").textContent = `${whole(state.drawn)} of ${whole(data.edges.length)}`;
}

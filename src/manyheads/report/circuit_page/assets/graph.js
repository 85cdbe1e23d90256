// The graph. Its nodes and routes were laid out beforehand, in a narrow form and a wide one.

const graph = byId("graph");
const [NODE_WIDTH, NODE_HEIGHT] = data.node_size;
const KEY_HEIGHT = 26;
const BEND = 9; // how far before a corner an edge starts to turn

function currentLayout() {
  const [narrow, wide] = currentDrawing().layouts;
  return graph.parentElement.clientWidth < 0.8 * wide.width ? narrow : wide;
}

function roundedPath(points) {
  const towards = ([x, y], [otherX, otherY]) => {
    const share = Math.min(0.5, BEND / Math.hypot(otherX - x, otherY - y));
    return [x + share * (otherX - x), y + share * (otherY - y)];
  };
  const turn = (corner, index) => `L${towards(corner, points[index])}Q${corner} ${towards(corner, points[index + 2])}`;
  return `M${points[0]}${points.slice(1, -1).map(turn).join("")}L${points.at(-1)}`;
}

function edgeShape(edge, route) {
  const share = Math.abs(edge.score / data.edges[0].score) || 0;
  const input = edge.input ? `'s ${INPUT_NAMES[edge.input]}` : "";
  return svg("path.edge", {
    class: [signClass(edge.score), edge.input, [edge.from, edge.to].includes(state.node) && "near"],
    d: roundedPath(route),
    "stroke-width": 0.6 + 5 * Math.sqrt(share),
    ...hinted(() => `${edge.from} → ${edge.to}${input}: ${signed(edge.score, 3)}`),
  });
}

function nodeShape(node, [x, y], isTabStop) {
  const box = { x: x - NODE_WIDTH / 2, y: y - NODE_HEIGHT / 2, width: NODE_WIDTH, height: NODE_HEIGHT };
  const choose = () => {
    navigate({ node });
    revealPanel();
  };
  return svg(
    "a.node",
    {
      class: isHead(node) ? null : "plain",
      ...linkAttributes({ node }, choose),
      // The graph is one stop for Tab, and the arrow keys move within it.
      tabindex: isTabStop ? 0 : -1,
      "data-node": node,
      "aria-current": String(node === state.node),
    },
    svg("rect", { ...box, rx: isHead(node) ? NODE_HEIGHT / 2 : 3 }),
    svg("text", { x, y }, node),
  );
}

/** It is a part of the drawing, so that a saved figure explains itself. */
function graphKey(width) {
  const entries = { helps: "helps", hinders: "hinders", q: "to query", k: "to key", v: "to other" };
  const step = Math.min(width / 5, 96);
  return Object.entries(entries).map(([look, label], index) => {
    const [x, y] = [index * step, -KEY_HEIGHT / 2];
    return svg("g.key", svg("line", { class: look, x1: x, x2: x + 20, y1: y, y2: y }), svg("text", { x: x + 24, y }, label));
  });
}

const focusGraph = () => graph.querySelector('[tabindex="0"]').focus();

function drawGraph() {
  const hadFocus = graph.contains(document.activeElement);
  const { width, height, nodes, routes } = currentLayout();
  const tabStop = state.node in nodes ? state.node : "logits";
  const edges = currentDrawing().indices.map((index, place) => edgeShape(data.edges[index], routes[place]));
  const isNear = (shape) => shape.classList.contains("near");
  graph.setAttribute("viewBox", `0 ${-KEY_HEIGHT} ${width} ${height + KEY_HEIGHT}`);
  graph.style.maxWidth = `${1.2 * width}px`;
  fill(
    graph,
    graphKey(width),
    edges.reverse().sort((one, other) => isNear(one) - isNear(other)),
    Object.entries(nodes).map(([node, centre]) => nodeShape(node, centre, node === tabStop)),
  );
  if (hadFocus) focusGraph();
}

/** Select the nearest node in the same row, or in the next row up or down. */
function moveInGraph(across, down) {
  const { nodes } = currentLayout();
  const [x, y] = nodes[state.node] ?? nodes.logits;
  const lies = ([otherX, otherY]) => (down ? (otherY - y) * down > 0 : otherY === y && (otherX - x) * across > 0);
  const distance = ([otherX, otherY]) => 1000 * Math.abs(otherY - y) + Math.abs(otherX - x);
  const ahead = Object.keys(nodes).filter((node) => lies(nodes[node]));
  const [node] = ahead.sort((one, other) => distance(nodes[one]) - distance(nodes[other]));
  if (node) update({ node });
}

const SAVED_STYLES = [
  "fill", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font-family", "font-size", "text-anchor",
  "dominant-baseline",
];

/** The graph as a file of its own, which has no style sheet and so carries each style as an attribute. */
function graphAsSvg() {
  const copy = (original) => {
    const shape = svg(original.tagName === "a" ? "g" : original.tagName);
    for (const { name, value } of original.attributes) {
      if (/^(d|r?x|y|[xy][12]|width|height)$/.test(name)) shape.setAttribute(name, value);
    }
    const style = getComputedStyle(original);
    for (const name of SAVED_STYLES) shape.setAttribute(name, style.getPropertyValue(name));
    return fill(shape, original.children.length ? [...original.children].map(copy) : original.textContent);
  };
  const { width, height } = currentLayout();
  const { edges, faithfulness, error } = currentDrawing();
  const caption = `${counted(edges, "edge")}, with a faithfulness of ${withError(faithfulness, error)}`;
  const box = { x: -8, y: -KEY_HEIGHT, width: width + 16, height: height + 2 * KEY_HEIGHT };
  const lettering = { "text-anchor": "middle", "font-family": "sans-serif", "font-size": 12 };
  const figure = svg(
    "svg",
    { viewBox: Object.values(box).join(" "), width: box.width, height: box.height },
    svg("title", document.title),
    svg("rect", { ...box, fill: themeColour("paper") }),
    [...graph.children].map(copy),
    svg("text", { x: width / 2, y: height + 12, fill: themeColour("ink"), ...lettering }, caption),
  );
  return new XMLSerializer().serializeToString(figure);
}

function saveGraph() {
  const href = `data:image/svg+xml,${encodeURIComponent(graphAsSvg())}`;
  el("a", { href, download: `circuit-${state.edges}.svg` }).click();
}

// The circuit, and what the reader has chosen. The address holds the choice, so that a link shows the same view.

const data = JSON.parse(byId("data").textContent);
const DEFAULT_DRAWN = 100;

const isHead = (node) => /^L\d+H\d+$/.test(node);

/** A number that grows in the order in which the nodes run. The heads of a layer share one. */
function depthOf(node) {
  if (node === "embed") return -1;
  if (node === "logits") return Number.MAX_SAFE_INTEGER;
  const layer = Number(node.match(/\d+/)[0]);
  return isHead(node) ? 2 * layer : 2 * layer + 1;
}

const nodesOf = (edges) => [...new Set(edges.flatMap((edge) => [edge.from, edge.to]))];
const allNodes = [...new Set([...data.circuit.heads, ...nodesOf(data.edges), "embed", "logits"])];

const state = { theme: matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light" };
document.documentElement.dataset.theme = state.theme;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const count = (name, usual, most) => clamp(Number.parseInt(given.get(name) ?? usual) || 0, 0, most);
  const node = given.get("node");
  state.unknown = node && !allNodes.includes(node) ? node : null;
  state.node = allNodes.includes(node) ? node : (data.circuit.heads[0] ?? "logits");
  state.drawn = count("edges", DEFAULT_DRAWN, data.edges.length);
  state.text = count("text", 0, data.texts.length - 1);
  state.query = given.has("query") ? count("query", 0, Infinity) : null;
}

function address(changes = {}) {
  const { node, drawn, text, query } = { ...state, ...changes };
  return `#${new URLSearchParams({ node, edges: drawn, text, ...(query === null ? {} : { query }) })}`;
}

/** Change the view without adding a step to the browser's history. Links to other nodes do add one. */
function adjust(changes) {
  Object.assign(state, changes);
  history.replaceState(null, "", address());
}

const signClass = (score) => (score < 0 ? "hinders" : "helps");
const withError = (mean, error) => (error === null ? brief(mean) : `${brief(mean)} ± ${brief(error)}`);

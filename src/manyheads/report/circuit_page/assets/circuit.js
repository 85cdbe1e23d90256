// The circuit, and what the reader can choose of it.

const data = embeddedData();
// For each text, the levels of [the circuit's heads, the last queries, keys].
const patterns = await Promise.all(data.texts.map((_, index) => embeddedArray(`patterns-${index}`)));

const OPENING_EDGES = 100;
const INPUT_NAMES = { q: "query", k: "key", v: "value" };

const isHead = (node) => data.circuit.heads.includes(node);
const allNodes = [
  ...new Set([...data.circuit.heads, ...data.edges.flatMap((edge) => [edge.from, edge.to]), "embed", "logits"]),
];

/** Only circuits that were run are drawn, so that the faithfulness beside a drawing is its own. */
const sizes = data.drawings.map((drawing) => drawing.edges);
const currentDrawing = () => data.drawings[sizes.indexOf(state.edges)];

const signClass = (score) => (score < 0 ? "hinders" : "helps");
const withError = (mean, error) => (error === null ? fixed(mean) : `${fixed(mean)} ± ${fixed(error)}`);

const CHOICES = {
  opening: {
    node: data.circuit.heads[0] ?? "logits",
    edges: sizes.findLast((size) => size <= OPENING_EDGES) ?? sizes[0],
    text: 0,
    query: null, // the last token
    listsAll: false,
  },
  fields: {
    node: oneOf(() => allNodes),
    edges: { read: (text) => sizes.find((size) => String(size) === text) },
    prompt: { field: "text", ...countedFromOne(() => data.texts.length) },
    token: { field: "query", ...countedFromOne(({ text }) => data.texts[text].tokens.length) },
    list: { field: "listsAll", read: (text) => text === "all" || undefined, write: () => "all" },
  },
  implied: ({ text = state.text }) => (text === state.text ? {} : { query: null }),
  placeLeft: ({ node = state.node }) => (node === state.node ? null : state.node),
};

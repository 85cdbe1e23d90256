// The embedded data, with each head tied to its layer.

const report = embeddedData();

const STACK_TITLES = { enc: "Encoder", dec: "Decoder", cross: "Cross-attention", vision: "Vision", text: "Text" };
const stacks = groupBy(report.layers, (layer) => layer.stack);
const layers = [...stacks.values()].flat();
const heads = layers.flatMap((layer) => layer.heads);
const headsById = new Map(heads.map((head) => [head.id, head]));

for (const layer of layers) {
  layer.index = Number(layer.name.match(/\d+$/)[0]);
  layer.groups = groupBy(layer.heads, (head) => head.kv);
  layer.shared = layer.groups.size < layer.heads.length;
  layer.heads.forEach((head, slot) =>
    Object.assign(head, { layer, slot, circuit: report.wiring?.heads[head.id] }),
  );
}

const ranked = heads.filter((head) => head.importance !== null).sort((a, b) => b.importance - a.importance);
const meanImportance = sum(ranked.map((head) => head.importance)) / ranked.length;
ranked.forEach((head, index) => {
  head.rank = index + 1;
  head.weight = meanImportance ? head.importance / meanImportance : 0;
});

const isSpeciality = (role) => !report.roles[role].resting;
const holders = new Map(
  Object.keys(report.roles).map((role) => [role, heads.filter((head) => head.roles.includes(role))]),
);
const holdersOf = (role) => holders.get(role);

/** The rarest first: where there is room for one mark, that says most. */
const specialitiesOf = (head) =>
  head.roles.filter(isSpeciality).sort((a, b) => holdersOf(a).length - holdersOf(b).length);

/** The head that `L5H10`, `5.10` or `enc.l2h3` names, if the model has it. */
function findHead(text) {
  const match = text.trim().match(/^((?:enc|dec|cross|vision|text)\.)?(?:l(\d+)h|(\d+)\.)(\d+)$/i);
  if (!match) return undefined;
  const [, stack = "", layer, dottedLayer, head] = match;
  return headsById.get(`${stack.toLowerCase()}L${Number(layer ?? dottedLayer)}H${Number(head)}`);
}

/**
 * The labels of the rows and columns of a layer's patterns. A decoder's rows also have the token that each
 * has `read` and the one that it has `predicted`. Cross-attention looks up what comes next, so that names its rows.
 */
function tokensOf(layer, textNumber) {
  const text = report.texts[textNumber];
  const { tokens, decoder_tokens: read, predicted_tokens: predicted, sinks, media } = text;
  if (layer.stack === "dec") return { queries: read, keys: read, read, predicted, sinks: text.decoder_sinks };
  if (layer.stack === "text") return { queries: read, keys: read, sinks: text.decoder_sinks };
  if (layer.stack === "cross") return { queries: predicted, keys: tokens, read, predicted, sinks, media };
  // A recording's padding is a key, but no query.
  const queries = media?.loudness ? tokens.slice(0, media.loudness.length) : tokens;
  return { queries, keys: tokens, sinks, media };
}

// The page's data, and the reader's way through it: a word of the answer, one of its sources, and a path of looks.
//
// A look is a head's attention from one position to another. A place is an index into `tokens`, which in an
// encoder-decoder holds the input and then the decoder's tokens, each with positions of its own.

const data = embeddedData();
const { tokens, nodes } = data;
const decoderStart = data.decoder_start ?? 0;

const isHead = (node) => /H\d+$/.test(node);
const heads = nodes.filter(isHead);
const queryPlace = (head, position) => position + (/^(dec|cross)\./.test(head) ? decoderStart : 0);
const keyStart = (head) => (head.startsWith("dec.") ? decoderStart : 0);
const positionOf = (place) => (place >= decoderStart ? place - decoderStart : place);

function lookOf(head, query, key) {
  return { head, query, key, name: `${head}-${query}-${key}`, from: queryPlace(head, query), to: keyStart(head) + key };
}

function lookNamed(name) {
  const [, head, query, key] = name.match(/^(.+)-(\d+)-(\d+)$/) ?? [];
  if (!heads.includes(head)) return undefined;
  const look = lookOf(head, Number(query), Number(key));
  return look.from < tokens.length && look.to < tokens.length ? look : undefined;
}

const byEffect = (one, other) => other.effect - one.effect;

const words = data.words.map((word) => {
  const part = ([node, source, effect, attention]) => {
    return { node: nodes[node], look: lookOf(nodes[node], word.position, source), effect, attention };
  };
  return { ...word, place: decoderStart + word.position, parts: word.parts.map(part).sort(byEffect) };
});

/** A look's score with its rivals and its writers, or null if the page left it out. */
function scoreOf(look) {
  if (!Object.hasOwn(data.scores, look.name)) return null;
  const [score, rivals, ...sides] = data.scores[look.name];
  const writer = (position) => ([node, effect, source, attention]) => {
    const own = source === undefined ? null : lookOf(nodes[node], position, source);
    return { node: nodes[node], effect, attention, look: own };
  };
  return {
    score,
    attention: rivals.find(([key]) => key === look.key)[2],
    rivals: rivals.map(([key, score, attention]) => ({ look: lookOf(look.head, look.query, key), score, attention })),
    queryWriters: sides[0].map(writer(look.query)),
    keyWriters: sides[1].map(writer(look.key)),
  };
}

const chosenWord = () => words[state.word];
const pathNames = () => (state.path ? state.path.split("_") : []);
const chosenPath = () => pathNames().map(lookNamed);
const chosenLook = () => chosenPath().at(-1);
const partsFrom = (place) => chosenWord().parts.filter(({ look }) => look.to === place);

// Each of these gives the changes that lead somewhere.
const toWord = (word) => ({ word, source: null, path: "" });
const toSource = (source) => ({ source, path: "" });
const toPart = (look) => ({ source: look.to, path: look.name });
const toWriter = (look) => ({ path: [...pathNames(), look.name].join("_") });

/** The same head and query as now, with another key. */
function toRival(look) {
  const earlier = pathNames().slice(0, -1);
  return earlier.length || !words.length ? { path: [...earlier, look.name].join("_") } : toPart(look);
}

function oneStepUp() {
  if (pathNames().length > (words.length ? 0 : 1)) return { path: pathNames().slice(0, -1).join("_") };
  return { source: null };
}

function oneStepDown() {
  const look = chosenLook();
  if (look) {
    const score = scoreOf(look);
    const writers = score ? [...score.keyWriters, ...score.queryWriters] : [];
    const [largest] = writers.filter((writer) => writer.look && writer.effect > 0).sort(byEffect);
    return largest ? toWriter(largest.look) : {};
  }
  if (state.source !== null) return partsFrom(state.source).map(({ look }) => toPart(look))[0] ?? {};
  const effects = chosenWord().by_source;
  return effects.some(Boolean) ? toSource(effects.indexOf(Math.max(...effects))) : {};
}

/** Of rows in falling order of effect, those that raise most and those that lower most. */
function ends(rows, raising, lowering) {
  const lowest = rows.filter(({ effect }) => effect < 0).slice(-lowering);
  return [...rows.filter(({ effect }) => effect > 0).slice(0, raising), ...lowest];
}

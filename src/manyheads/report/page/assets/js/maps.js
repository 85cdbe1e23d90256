// Attention maps. A layer is inflated when it is first shown, and only the latest few are kept.
// A stored level is 255 times the square root of the weight, which keeps small weights apart.

const KEPT_LAYERS = 6;
const inflated = new Map();

const weightOf = (level) => (level / 255) ** 2;

/** For each head of a layer: its tokens, and `row(query)`, the levels that a query gives to the keys. */
async function patternsOf(layer, textNumber) {
  const name = `${textNumber}-${layer.name}`;
  const pending = inflated.get(name) ?? embeddedArray(name);
  inflated.delete(name);
  inflated.set(name, pending);
  if (inflated.size > KEPT_LAYERS) inflated.delete(inflated.keys().next().value);

  const levels = await pending;
  const tokens = tokensOf(layer, textNumber);
  const width = tokens.keys.length;
  const sinks = new Set(tokens.sinks);
  const hides = (key) => state.hideSinks && sinks.has(key);
  return layer.heads.map((head) => {
    const start = (query) => (head.slot * tokens.queries.length + query) * width;
    return {
      head,
      textNumber,
      ...tokens,
      sinkWeight: (query) => sum(tokens.sinks.map((key) => weightOf(levels[start(query) + key]))),
      hides,
      // Every view reads this, so the sinks are hidden from all of them alike.
      row(query) {
        const row = levels.subarray(start(query), start(query) + width);
        return state.hideSinks ? row.map((level, key) => (hides(key) ? 0 : level)) : row;
      },
    };
  });
}

/** Draw a pattern over a whole canvas. Where tokens outnumber pixels, a pixel shows its largest weight. */
function paintPattern(canvas, pattern, width, height) {
  const context = sizedContext(canvas, width, height);
  const [queries, keys] = [pattern.queries.length, pattern.keys.length];
  const [rows, columns] = [Math.min(queries, canvas.height), Math.min(keys, canvas.width)];
  const pooled = new Int16Array(rows * columns).fill(-1);
  const columnOf = Uint16Array.from(range(keys), (key) => (key * columns) / keys);
  for (let query = 0; query < queries; query++) {
    const [levels, start] = [pattern.row(query), Math.floor((query * rows) / queries) * columns];
    const seen = pattern.head.layer.causal ? query + 1 : keys;
    for (let key = 0; key < seen; key++) {
      if (pattern.hides(key)) continue;
      if (levels[key] > pooled[start + columnOf[key]]) pooled[start + columnOf[key]] = levels[key];
    }
  }

  const palette = patternPalette();
  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer);
  for (let index = 0; index < pooled.length; index++) {
    if (pooled[index] >= 0) pixels[index] = palette[pooled[index]];
  }
  const source = el("canvas", { width: columns, height: rows });
  source.getContext("2d").putImageData(image, 0, 0);
  context.imageSmoothingEnabled = false;
  context.drawImage(source, 0, 0, width, height);
}

const palettes = {};

function patternPalette() {
  const opaque = (level) => [...shade(level / 255), 255];
  return (palettes[state.theme] ??= new Uint32Array(Uint8Array.from(range(256).flatMap(opaque)).buffer));
}

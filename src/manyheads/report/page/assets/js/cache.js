// The KV cache for a context, a batch and a number of KV heads. Sums are exact, as they are in `manyheads calc`.

const LARGEST_COUNT = 1e9;

function cacheBytes(design, { context, batch, dtype }, counts = () => true) {
  const ofLayer = ({ count, bytes, window, cross }) => {
    const tokens = cross ? (report.cache.source_context ?? context) : Math.min(context, window ?? context);
    return BigInt(count * bytes[dtype]) * BigInt(tokens) * BigInt(batch);
  };
  return design.layers.filter(counts).reduce((total, layer) => total + ofLayer(layer), 0n);
}

const isSelfAttention = (layer) => !layer.cross;
const kvCounts = (design) => [...new Set(design.layers.map((layer) => layer.kv_heads))].sort((a, b) => a - b);

function kvLabel(design) {
  const counts = kvCounts(design);
  return counts.length > 1 ? `${counts[0]}–${counts.at(-1)}` : String(counts[0]);
}

/** A slider over powers of two, beside a field for any exact number. */
function countControl(label, value, largest, change) {
  const field = el("input", {
    type: "number",
    min: 1,
    max: LARGEST_COUNT,
    required: "",
    value,
    "aria-label": label,
  });
  const slider = el("input", {
    type: "range",
    max: Math.ceil(Math.log2(largest)),
    "aria-label": `${label}, doubling`,
  });
  slider.value = Math.log2(value);
  slider.addEventListener("input", () => change((field.value = 2 ** slider.valueAsNumber)));
  field.addEventListener("input", () => {
    if (!field.validity.valid) return;
    slider.value = Math.log2(field.valueAsNumber);
    change(field.valueAsNumber);
  });
  return el("div.control", el("div", el("span", label), field), slider);
}

/** Query heads above the KV heads that they read, in a layer with the most heads. */
function sharingDiagram(design) {
  const { heads: count, kv_heads: kvCount } = design.layers.toSorted((a, b) => b.heads - a.heads)[0];
  if (!count || count % kvCount) return null;
  const width = 300;
  const at = (index, of) => ((index + 0.5) * width) / of;
  const size = Math.min(14, width / count - 2);
  const box = (name, x, y) => svg(`rect.${name}`, { x: x - size / 2, y, width: size, height: 14, rx: 2.5 });
  const wire = (head) => {
    const [from, to] = [at(head, count), at(Math.floor((head * kvCount) / count), kvCount)];
    return svg("path.wire", { d: `M${from} 14C${from} 36 ${to} 30 ${to} 52` });
  };
  return el(
    "figure.sharing",
    el("figcaption", counted(count, "query head")),
    svg(
      "svg",
      { viewBox: `0 0 ${width} 66`, "aria-hidden": true },
      range(count).map((head) => [wire(head), box("query", at(head, count), 0)]),
      range(kvCount).map((kv) => box("kv", at(kv, kvCount), 52)),
    ),
    el("figcaption", `${counted(kvCount, "KV head")} in the cache`),
  );
}

function cacheRemarks(design, load) {
  const { max_context, source_context, notes } = report.cache;
  const windowed = design.layers.filter((layer) => layer.window && layer.window < load.context);
  const stop = ({ count, window }) =>
    `The window of ${whole(window)} tokens caps ${counted(count, "layer")}.`;
  const source = counted(source_context ?? load.context, "token");
  return compact([
    max_context &&
      load.context > max_context &&
      `The model itself stops at ${counted(max_context, "token")}.`,
    windowed.map(stop),
    design.layers.some((layer) => layer.cross) && `Cross-attention is counted for a source of ${source}.`,
    notes,
  ]).map((remark) => el("p.note", remark));
}

function cacheAnswer(design, load) {
  const total = cacheBytes(design, load);
  const own = cacheBytes(design, load, isSelfAttention);
  const perToken = cacheBytes(design, { ...load, context: 1, batch: 1 }, isSelfAttention);
  const size = (name, bytes) => el("output", { name, "data-bytes": bytes }, formatBytes(bytes));
  const largest = Math.max(...report.cache.designs.map((other) => Number(cacheBytes(other, load))));
  const row = (other) => [
    [el(other === design ? "strong" : "span", other.name), other.current && el("span.tag", "this model")],
    kvLabel(other),
    gauge(Number(cacheBytes(other, load)), { most: largest, strong: other === design }),
    formatBytes(cacheBytes(other, load)),
  ];
  return [
    el("p.headline", size("total", total)),
    el(
      "p.note",
      `for ${counted(load.batch, "sequence")} of ${counted(load.context, "token")}, in ${load.dtype}`,
    ),
    el(
      "dl.figures",
      figureOf(size("per-token", perToken), "For each token"),
      own < total && figureOf(size("cross", total - own), "Of it, cross-attention"),
      figureOf(size("weights", BigInt(design.weight_bytes[load.dtype])), "Attention weights"),
      figureOf(`${brief(Number(total) / design.weight_bytes[load.dtype])}×`, "Cache against weights"),
    ),
    table(["Design", "KV heads", "", "Cache"], report.cache.designs.map(row)),
    cacheRemarks(design, load),
  ];
}

function cacheView() {
  const { designs, dtypes, dtype, context } = report.cache;
  const chosen = { context, batch: 1, dtype, design: designs.find((design) => design.current) };
  const [answer, diagram] = [el("div.answer", { "aria-live": "polite" }), el("div")];
  const choose = (field) => (value) => {
    chosen[field] = value;
    fill(answer, cacheAnswer(chosen.design, chosen));
    fill(diagram, sharingDiagram(chosen.design));
  };
  choose("dtype")(dtype);
  const choice = (label, field, options) =>
    el("div.control", el("span", label), segmented(label, options, chosen[field], choose(field)));
  return [
    intro(
      "The KV cache",
      "While it generates, the model keeps a key and a value for every token in every KV head. Heads that share a KV head share that cost.",
    ),
    el(
      "div.calculator",
      el(
        "div.controls",
        countControl("Context", context, Math.max(2 ** 20, context), choose("context")),
        countControl("Batch", 1, 2 ** 10, choose("batch")),
        choice(
          "Precision",
          "dtype",
          dtypes.map((dtype) => [dtype, dtype]),
        ),
        choice(
          "KV heads",
          "design",
          designs.map((other) => [other, kvLabel(other)]),
        ),
        diagram,
      ),
      answer,
    ),
  ];
}

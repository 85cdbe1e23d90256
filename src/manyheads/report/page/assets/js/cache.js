// The KV cache for a context, a batch and a number of KV heads. Sums are exact, as they are in `manyheads calc`.

const LARGEST_COUNT = 1e9;

/** A design's `parts` are what it caches for each token, by the most tokens that they hold. */
function cacheBytes(design, { context, batch, dtype }, counts = () => true) {
  const ofPart = ({ bytes, most_tokens, cross }) => {
    const held = Math.min(context, most_tokens ?? context);
    return BigInt(bytes[dtype]) * BigInt(cross ? (report.cache.source_context ?? context) : held);
  };
  return BigInt(batch) * design.parts.filter(counts).reduce((total, part) => total + ofPart(part), 0n);
}

const isSelfAttention = (part) => !part.cross;
const kvCounts = (design) => [...new Set(design.layers.map((layer) => layer.kv_heads))].sort((a, b) => a - b);

function kvLabel(design) {
  const counts = kvCounts(design);
  return counts.length > 1 ? `${counts[0]}–${counts.at(-1)}` : String(counts[0]);
}

/** Its number of KV heads, or its name where another design has that number too. */
function designLabel(design) {
  const alike = report.cache.designs.filter((other) => kvLabel(other) === kvLabel(design));
  return alike.length > 1 && design.current ? design.name : kvLabel(design);
}

/** A slider over powers of two, beside a field for any exact number. */
function countControl(label, field, largest) {
  const problem = el("p.problem", { id: `${field}-problem`, role: "alert" });
  const limits = { min: 1, max: LARGEST_COUNT, required: "" };
  const names = { id: field, "aria-label": label, "aria-describedby": problem.id };
  const input = el("input", { type: "number", ...limits, ...names });
  const slider = el("input", {
    type: "range",
    max: Math.ceil(Math.log2(largest)),
    "aria-label": `${label}, doubling`,
  });

  function check() {
    const { valid } = input.validity;
    const rule = `${label} must be a whole number from 1 to ${whole(LARGEST_COUNT)}.`;
    problem.textContent = valid ? "" : `${rule} The figures are still for ${whole(state[field])}.`;
    input.setAttribute("aria-invalid", !valid);
    return valid;
  }
  function show() {
    if (input.valueAsNumber !== state[field]) input.value = state[field];
    slider.value = Math.log2(state[field]);
    check();
  }
  input.addEventListener("input", () => check() && update({ [field]: input.valueAsNumber }));
  slider.addEventListener("input", () => update({ [field]: 2 ** slider.valueAsNumber }));
  watch([field], show);
  return el("div.control", el("div", el("span", label), input), slider, problem);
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
  const uncapped = BigInt(design.whole_token_bytes[load.dtype]) * BigInt(load.context) * BigInt(load.batch);
  const held = cacheBytes(design, load, isSelfAttention);
  const share = percent(Number(held) / Number(uncapped));
  const source = counted(source_context ?? load.context, "token");
  return compact([
    max_context &&
      load.context > max_context &&
      `The model itself stops at ${counted(max_context, "token")}.`,
    held < uncapped &&
      `Windows hold the cache to ${share} of the ${formatBytes(uncapped)} that it would take without them.`,
    design.parts.some((part) => part.cross) && `Cross-attention is counted for a source of ${source}.`,
    notes,
  ]).map((remark) => el("p.note", remark));
}

const size = (name, bytes) => el("output", { name, "data-bytes": bytes }, formatBytes(bytes));

const cacheTotal = (design, load) => [
  el("p.headline", size("total", cacheBytes(design, load))),
  el("p.note", `for ${counted(load.batch, "sequence")} of ${counted(load.context, "token")}, in ${load.dtype}`),
];

function cacheAnswer(design, load) {
  const { state_bytes } = report.cache;
  const total = cacheBytes(design, load);
  const own = cacheBytes(design, load, isSelfAttention);
  // Heads with windows of their own have no one size for a token, so theirs is the mean, as in the model's card.
  const averaged = design.name === "windowed";
  const tokens = BigInt(load.context) * BigInt(load.batch);
  const perToken = averaged ? (own + tokens / 2n) / tokens : BigInt(design.whole_token_bytes[load.dtype]);
  const capped = design.parts.some((part) => part.most_tokens);
  const when = averaged ? ", on average" : capped ? ", until windows fill" : "";
  const largest = Math.max(...report.cache.designs.map((other) => Number(cacheBytes(other, load))));
  const row = (other) => [
    [el(other === design ? "strong" : "span", other.name), other.current && el("span.tag", "this model")],
    kvLabel(other),
    gauge(Number(cacheBytes(other, load)), { most: largest, strong: other === design }),
    formatBytes(cacheBytes(other, load)),
  ];
  return [
    el(
      "dl.figures",
      figureOf(size("per-token", perToken), `For each token${when}`),
      own < total && figureOf(size("cross", total - own), "Of it, cross-attention"),
      state_bytes > 0 &&
        figureOf(size("state", BigInt(state_bytes) * BigInt(load.batch)), "Fixed state, besides"),
      figureOf(size("weights", BigInt(design.weight_bytes[load.dtype])), "Attention weights"),
      figureOf(`${brief(Number(total) / design.weight_bytes[load.dtype])}×`, "Cache against weights"),
    ),
    table(["Design", "KV heads", "", "Cache"], report.cache.designs.map(row)),
    cacheRemarks(design, load),
  ];
}

function cacheView() {
  const { designs, dtypes, context } = report.cache;
  const total = el("div.total", { "aria-live": "polite" });
  const answer = el("div.answer");
  const diagram = el("div");
  watch(["context", "batch", "dtype", "design"], () => {
    const design = designs.find(({ name }) => name === state.design);
    fill(total, cacheTotal(design, state));
    fill(answer, cacheAnswer(design, state));
    fill(diagram, sharingDiagram(design));
  });
  const choice = (label, field, options) =>
    el("div.control", el("span", label), segmented(label, field, options));
  const dtypeOptions = dtypes.map((dtype) => [dtype, dtype]);
  const designOptions = designs.map((design) => [design.name, designLabel(design)]);
  return [
    intro(
      "The KV cache",
      "While it generates, the model keeps a key and a value for every token in every KV head. Heads that share a KV head share that cost.",
    ),
    el(
      "div.calculator",
      total,
      el(
        "div.controls",
        countControl("Context", "context", Math.max(2 ** 20, context)),
        countControl("Batch", "batch", 2 ** 10),
        choice("Precision", "dtype", dtypeOptions),
        choice("KV heads", "design", designOptions),
        diagram,
      ),
      answer,
    ),
  ];
}

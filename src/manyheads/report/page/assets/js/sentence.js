// The text as it reads, shaded by where one token looks.
// Like the lines and the heatmap, it takes `pointing` and gives {node, show(query)}.

const NAMED_KEYS = 3;

/** Who looks. A decoder's position reads one token and predicts the next, and both are named. */
function queryName({ head, queries, read, predicted }, query) {
  if (!predicted) return [quoted(queries[query]), " looks at "];
  if (head.layer.stack === "dec") {
    return [quoted(read[query]), ", predicting ", quoted(predicted[query]), ", looks at "];
  }
  return ["To predict ", quoted(predicted[query]), " after ", quoted(read[query]), ", it looks at "];
}

function readout(pattern, query) {
  if (query === null) return "Point at a token to see where it looks. Click or tap to pin it.";
  const levels = pattern.row(query);
  const strongest = range(levels.length).sort((a, b) => levels[b] - levels[a]);
  const named = strongest
    .slice(0, NAMED_KEYS)
    .filter((key, rank) => (rank ? weightOf(levels[key]) >= 0.005 : levels[key] > 0));
  const target = (key) => el("span.target", quoted(pattern.keys[key]), ` ${percent(weightOf(levels[key]))}`);
  return [
    queryName(pattern, query),
    named.length ? named.map((key) => [target(key), " "]) : "nothing that is shown ",
    state.hideSinks && el("span.target", `(${percent(Math.min(1, pattern.sinkWeight(query)))} is hidden)`),
  ];
}

/** Let the reader choose the query in a run of tokens, by pointer or with the arrow keys. */
function makePointable({ node, spans }, pointing) {
  const onkeydown = (event) => {
    const last = spans.length - 1;
    const from = state.pinned ?? -1;
    const rightwards = node.dir === "rtl" ? -1 : 1;
    const to = { ArrowLeft: from - rightwards, ArrowRight: from + rightwards, Home: 0, End: last }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    update({ pinned: clamp(to, 0, last) });
    reveal(node, spans[state.pinned]);
  };
  configure(node, ["queries"], [{ tabindex: 0, role: "group", onkeydown, ...pointing.atTokens }]);
}

function sentenceView(pattern, pointing) {
  const queries = tokenRun(pattern.queries, "Tokens; the arrow keys move along them");
  const keys = pattern.keys === pattern.queries ? queries : tokenRun(pattern.keys, "Source tokens");
  const reading = el("p.readout", { "aria-live": "polite" });

  makePointable(queries, pointing);

  function show(query) {
    const levels = query === null ? null : pattern.row(query);
    keys.spans.forEach((span, key) => {
      const level = levels ? levels[key] : 0;
      const style = weightOf(level) >= 0.005 ? shadedStyle(level / 255) : {};
      span.style.backgroundColor = style["background-color"] ?? "";
      span.style.color = style.color ?? "";
    });
    queries.spans.forEach((span, index) => span.classList.toggle("focus", index === query));
    if (query !== null && !queries.node.matches(":hover")) reveal(queries.node, queries.spans[query]);
    fill(reading, readout(pattern, query));
  }

  const runs =
    keys === queries
      ? queries.node
      : el("div.two-runs", el("span.note", "Source"), keys.node, el("span.note", "Predicted"), queries.node);
  return { node: el("div.sentence", runs, reading), show };
}

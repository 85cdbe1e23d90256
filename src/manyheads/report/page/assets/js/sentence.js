// The text as it reads, shaded by where one token looks.
// Like the lines and the heatmap, it takes `pointing` and gives {node, show(query)}.

const NAMED_KEYS = 3;

function tokenRun(tokens, label) {
  const spans = tokens.map((token, index) => el("span.token", { "data-index": index }, token));
  return { spans, node: el("p.run", { dir: "auto", "aria-label": label }, spans) };
}

function readout(pattern, query) {
  if (query === null) return "Point at a token to see where it looks. Click to pin it.";
  const levels = pattern.row(query);
  const strongest = range(levels.length).sort((a, b) => levels[b] - levels[a]);
  const named = strongest
    .slice(0, NAMED_KEYS)
    .filter((key, index) => !index || weightOf(levels[key]) >= 0.005);
  const quoted = (token) => el("bdi.quoted", tokenLabel(token));
  return [
    quoted(pattern.queries[query]),
    " looks at ",
    named.map((key) => el("span.target", quoted(pattern.keys[key]), ` ${percent(weightOf(levels[key]))} `)),
  ];
}

function sentenceView(pattern, pointing) {
  const queries = tokenRun(pattern.queries, "Tokens; the arrow keys move along them");
  const keys = pattern.keys === pattern.queries ? queries : tokenRun(pattern.keys, "Source tokens");
  const reading = el("p.readout", { "aria-live": "polite" });

  const onkeydown = (event) => {
    const last = pattern.queries.length - 1;
    const from = state.pinned ?? -1;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    update({ pinned: clamp(to, 0, last) });
    reveal(queries.node, queries.spans[state.pinned]);
  };
  configure(queries.node, ["queries"], [{ tabindex: 0, role: "group", onkeydown, ...pointing.atTokens }]);

  function show(query) {
    const levels = query === null ? null : pattern.row(query);
    keys.spans.forEach((span, key) => {
      const level = levels && !(state.hideFirst && key === 0) ? levels[key] : 0;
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
      : el("div.two-runs", el("span.note", "Source"), keys.node, el("span.note", "Decoder"), queries.node);
  return { node: el("div.sentence", runs, reading), show };
}

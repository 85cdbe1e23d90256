// The first two steps: why a word, and what one token gave to it.

function wordPanel(word) {
  const effects = nodes.map((node, index) => ({ node, effect: word.by_node[index] }));
  const totalOf = (belongs) => sum(effects.filter(({ node }) => belongs(node)).map(({ effect }) => effect));
  const kinds = [
    { title: "Attention heads", remark: "bring things from other tokens", effect: totalOf(isHead) },
    { title: "MLPs", remark: "work on what is already at this token", effect: totalOf((node) => /MLP/.test(node)) },
    { title: "Mixers", remark: nodeRemark("mixer"), effect: totalOf((node) => node.startsWith("mixer")) },
    ...effects.filter(({ node }) => node in NODE_TITLES).map((each) => nodeRow(each)),
  ];
  const sources = word.by_source.map((effect, place) => ({ title: placed(place), effect, changes: toSource(place) }));
  const withLook = (each) => {
    const own = word.parts.filter(({ node }) => node === each.node);
    return nodeRow({ ...(each.effect > 0 ? own[0] : own.at(-1)), ...each }, toPart);
  };
  const rivals = word.likeliest.map(([token, share]) => el("span.rival", quoted(token), ` ${percent(share, 1)}`));
  return [
    el("header.panel-header", el("h2", "Why ", quoted(word.token), "?")),
    lesson(
      `At `, placed(word.place), ` the model gives it a probability of ${percent(word.probability, 1)}. That comes from its `,
      el("b", "logit"), `, the model's vote for it, which is ${fixed(Math.abs(word.logit))} `,
      `${word.logit < 0 ? "below" : "above"} the average token's. Every part of the model adds to that one number.`,
    ),
    effectList(kinds.filter(({ effect }) => effect)),
    section(
      "Which tokens did the heads take it from?",
      "Choose one to see the heads that carried it.",
      effectList(ends(sources.sort(byEffect), 6, 2), { total: sum(word.by_source), others: "All other tokens" }),
    ),
    section(
      "Which heads and MLPs gave most?",
      null,
      effectList(ends(effects.sort(byEffect), 6, 3).map(withLook), { total: word.logit }),
    ),
    section("The model's first choices", null, el("p.rivals", rivals)),
  ];
}

function sourcePanel(word, place) {
  const total = word.by_source[place] ?? 0;
  const row = (part) => {
    const share = percent(part.attention, part.attention < 0.01 ? 2 : 0);
    return { ...nodeRow(part, toPart), remark: `attention ${share} × value ${signed(part.effect / part.attention)}` };
  };
  const rows = ends(partsFrom(place), 10, 4).map(row);
  return [
    el("header.panel-header", el("h2", "What ", placed(place), " gave to ", quoted(word.token))),
    lesson(
      `It gave ${signed(total)} of the logit's ${signed(word.logit)}. Each head makes a `, el("b", "value"),
      " from the stream of this token, and carries it to ", placed(word.place), " as strongly as its ",
      el("b", "attention"), " falls here. So a head's effect is how much it looks, times what the value says for ",
      quoted(word.token), ".",
    ),
    positionOf(place) === 0 && sinkNote(),
    section(
      "Which heads carried it?",
      rows.length ? "Choose one to see why it looked here." : "Each gave too little for this page to keep.",
      effectList(rows, { total, others: "All other heads" }),
    ),
  ];
}

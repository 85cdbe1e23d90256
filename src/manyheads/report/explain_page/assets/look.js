// The third step, which repeats down the layers: why a head looked from one token to another.

function lookPanel(look) {
  const score = scoreOf(look);
  const header = el(
    "header.panel-header",
    el("h2", `Why ${look.head} looked from `, placed(look.from), " to ", placed(look.to)),
    roleBadges(look.head),
  );
  if (!score) return [header, leftOut(look)];
  const beside = [...score.queryWriters, ...score.keyWriters];
  const writers = (listed) => effectList(listed.map((each) => nodeRow(each, toWriter)), { total: score.score, beside });
  return [
    header,
    lesson(
      "The head makes a ", el("b", "query"), " from the stream of ", placed(look.from), ": what it looks for. It makes a ",
      el("b", "key"), " from that of every token it can see: what is on offer there. How well the two match is the ",
      el("b", "score"), `, here ${signed(score.score)}. A softmax turns the scores into attention, so only their `,
      `differences count, and this key gets ${percent(score.attention, 1)}.`,
    ),
    look.key === 0 && sinkNote(),
    section("The keys that compete", null, rivalList(score.rivals, look)),
    el(
      "div.sides",
      section(["Who wrote the query, at ", placed(look.from), "?"], null, writers(score.queryWriters)),
      section(["Who wrote the key, at ", placed(look.to), "?"], null, writers(score.keyWriters)),
    ),
    el(
      "p.note.after",
      "A stream is the sum of all that earlier layers wrote to it, so each of the two lists adds up to the score. ",
      "A writer that raises all keys alike changes nothing, so compare with a key that competes. ",
      beside.some(({ look }) => look)
        ? "Choose a head to see why it looked where it did."
        : "No earlier head is among the largest, so this path ends here.",
    ),
    look.name === data.focus && Boolean(data.contrast) && contrastSection(score),
  ];
}

/** The page has this for the one score that it was made for. */
function contrastSection({ queryWriters, keyWriters }) {
  const [total, ...sides] = data.contrast;
  const list = (title, parts, known) => {
    const writers = ends(parts.map(([node, , effect]) => ({ node, effect })), 5, 1);
    const row = (writer) => nodeRow({ ...known.find(({ node }) => node === writer.node), ...writer }, toWriter);
    return el("div", el("h4", title), effectList(writers.map(row), { total }));
  };
  return section(
    "Why this key, and not the others?",
    `Its score is ${signed(total)} from their mean. Each part here is less its own mean over them.`,
    el("div.sides", list("Through the query", sides[0], queryWriters), list("Through the key", sides[1], keyWriters)),
  );
}

function rivalList(rivals, chosen) {
  const isChosen = ({ look }) => look.key === chosen.key;
  const row = (rival) =>
    listRow(
      placed(rival.look.to),
      `score ${signed(rival.score)}`,
      gauge(rival.attention, { strong: isChosen(rival) }),
      percent(rival.attention, 1),
      !isChosen(rival) && toRival(rival.look),
      isChosen(rival) && "chosen",
    );
  return el("ul.effects", rivals.filter((rival, rank) => rank < 4 || isChosen(rival)).map(row));
}

function leftOut({ head, query, key }) {
  return lesson(
    "This page keeps the scores to which the largest effects lead, and this is not among them. To split it, run ",
    el("code", "manyheads explain"), " on the same text with ",
    el("code", `--head ${head} --query ${query} --key ${key}`), ", or in Python call ",
    el("code", `why("${head}", ${query}, ${key})`), " on the result.",
  );
}

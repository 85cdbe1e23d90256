// The Importance view: which heads matter, and whether what a head writes tells.

const LISTED_HEADS = 8;
const writingMeasures = ["output_size", "ov_norm"].filter((name) => measures.has(name));

function claimVerdict(name, { verdict, spearman, quiet, unimportant, exception, exception_rank }) {
  const { valueOf } = measures.get(name);
  const quietest = ranked.toSorted((a, b) => valueOf(a) - valueOf(b)).slice(0, quiet);
  const specialists = quietest.filter((head) => head.roles.some(isSpeciality)).length;
  const sentences = [
    `Of the ${counted(quiet, "head")} in the quarter that writes least, ${unimportant} ${unimportant === 1 ? "is" : "are"}`,
    `also in the quarter that matters least, where chance would put ${fixed(quiet / 4, 1)}.`,
    `The most important of them is ${exception}, which ranks ${exception_rank} of ${ranked.length}.`,
    specialists > 0 &&
      `Among them, ${specialists} ${specialists === 1 ? "is" : "are"} specialised, and other inputs may need ${specialists === 1 ? "it" : "them"}.`,
  ];
  return [
    el("h3", `The rule that small outputs matter little ${verdict} here`),
    el("p", linked(compact(sentences).join(" "))),
    el(
      "dl.figures",
      figureOf(fixed(spearman), "Rank correlation"),
      figureOf(`${unimportant} of ${quiet}`, "In both quarters"),
    ),
  ];
}

function rankTable(title, members, order) {
  const row = (head) => [headLink(head.id), el("span.note", roleTitles(head)), `${brief(head.weight)}×`];
  const listing = table(["Head", "Roles", "Against the mean"], members.map(row));
  return el(
    "section",
    el("h3", title),
    listing,
    sortButton("importance", "See all heads in this order", order),
  );
}

function alikeTable() {
  const pairs = alikePairs(LISTED_HEADS);
  const row = ({ ids, pattern, output }) => [linked(ids.join(" and ")), fixed(pattern), fixed(output)];
  return (
    pairs.length > 0 &&
    el("section", el("h3", "Most alike in one layer"), table(["Heads", "Pattern", "Output"], pairs.map(row)))
  );
}

function writingPlot() {
  const plot = el("div");
  const verdict = el("section.claim");
  const meaning = el("p.note");
  function draw() {
    const name = state.writing ?? writingMeasures[0];
    const claim = report.wiring?.writes_little[name];
    fill(plot, writingScatter(plot.clientWidth, name, claim));
    fill(verdict, claim && claimVerdict(name, claim)).hidden = !claim;
    fill(meaning, el("strong", `${measures.get(name).title}. `), measures.get(name).meaning);
  }
  const options = writingMeasures.map((option) => [option, measures.get(option).title]);
  const picker = segmented("What a head writes", "writing", options);
  whenShown("importance", ["writing", "head"], draw);
  const key = el("p.note.point-key", el("span.specialist", "specialised"), el("span", "not specialised"));
  return el(
    "div.with-aside",
    el("div", el("div.toolbar", picker, key), plot),
    el(
      "aside",
      verdict,
      el("section", meaning, el("p.note", el("strong", "Importance. "), IMPORTANCE.meaning)),
    ),
  );
}

function importanceView() {
  const count = Math.min(LISTED_HEADS, Math.ceil(ranked.length / 2));
  return [
    intro(
      "Which heads matter",
      "Importance is measured on one set of inputs, for one head at a time. A head with a rare job can rank low and still be needed, and so can each of two heads that stand in for one another.",
    ),
    writingMeasures.length > 0 && writingPlot(),
    el(
      "div.thirds",
      rankTable("Most important", ranked.slice(0, count), "descending"),
      rankTable("Least important", ranked.slice(-count).reverse(), "ascending"),
      alikeTable(),
    ),
  ];
}

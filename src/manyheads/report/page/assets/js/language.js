// The Language view: the best head for each dependency relation, and for coreference.

const relations = Object.entries(report.syntax);

// Universal Dependencies' names. Other relations are shown by their label alone.
const RELATION_TITLES = {
  acl: "clause on a noun",
  "acl:relcl": "relative clause",
  advcl: "adverbial clause",
  advmod: "adverb",
  amod: "adjective",
  appos: "apposition",
  aux: "auxiliary",
  "aux:pass": "passive auxiliary",
  case: "adposition",
  cc: "conjunction",
  ccomp: "complement clause",
  "compound:prt": "verb particle",
  conj: "conjunct",
  cop: "copula",
  det: "determiner",
  expl: "expletive",
  iobj: "indirect object",
  mark: "subordinator",
  nmod: "noun modifier",
  "nmod:poss": "possessor",
  nsubj: "subject",
  "nsubj:pass": "passive subject",
  nummod: "numeral",
  obj: "object",
  obl: "oblique",
  punct: "punctuation",
  xcomp: "open complement",
};

const DIRECTION_TITLES = { to_governor: "dependent → governor", to_dependent: "governor → dependent" };

const baselineKey = () => tickKey("threshold", "baseline");
const scoredSection = (id, title, note, body) =>
  el("section.scored", { id }, el("h3", title), el("p.note", note), body);

function accuracyCells({ accuracy, baseline }) {
  return [
    gauge(accuracy, { strong: accuracy > baseline, ticks: { threshold: baseline } }),
    el("strong", percent(accuracy, 1)),
  ];
}

function syntaxTable() {
  const row = ([relation, score]) => [
    [
      el("strong", relation),
      Object.hasOwn(RELATION_TITLES, relation) && el("span.note.gloss", RELATION_TITLES[relation]),
    ],
    headLink(score.head),
    ...accuracyCells(score),
    [percent(score.baseline, 1), el("span.note", ` at ${signed(score.offset, 0)}`)],
    el("span.note", DIRECTION_TITLES[score.direction]),
    whole(score.count),
  ];
  const header = ["Relation", "Best head", baselineKey(), "Accuracy", "Baseline", "Direction", "Arcs"];
  const note =
    "How often a word's most attended word is its partner. The baseline always looks the same number of words away.";
  return scoredSection("syntax", "Syntax", note, table(header, relations.map(row)));
}

function coreferenceTable() {
  const score = report.coreference;
  const header = ["Best head", baselineKey(), "Accuracy", "Baseline", "Pronouns"];
  const row = [headLink(score.head), ...accuracyCells(score), percent(score.baseline, 1), whole(score.count)];
  const note =
    "How often a pronoun attends more to the right candidate than to the wrong one. The baseline takes the nearer.";
  return scoredSection("coreference", "Coreference", note, table(header, [row]));
}

function languageView() {
  return [
    intro(
      "Heads that follow grammar",
      `Each head is tried as a parser, with sub-word pieces merged into words. The best of ${counted(heads.length, "head")} can beat a baseline by luck, so trust wide margins and large counts.`,
    ),
    relations.length > 0 && syntaxTable(),
    report.coreference && coreferenceTable(),
  ];
}

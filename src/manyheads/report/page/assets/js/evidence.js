// A head's scores, each against its chance level and the threshold for the label.

function evidenceGauge(role, { score, chance, threshold, earned }) {
  const { least, most } = measures.get(role);
  return gauge(score, { least: least * most, most, strong: earned, ticks: { chance, threshold } });
}

function referenceKeys(role, { chance, threshold }) {
  const { short, low } = measures.get(role);
  return [
    chance !== null && tickKey("chance", `chance ${short(chance)}`),
    tickKey("threshold", low ? `at most ${short(threshold)}` : `threshold ${short(threshold)}`),
  ];
}

/** Why a head has its roles. Resting roles are spelled out only where it has no other. */
function earnedRoles(head) {
  const specialities = specialitiesOf(head);
  const rows = (specialities.length ? specialities : head.roles).map((role) => {
    const { title, meaning, short } = measures.get(role);
    const evidence = head.evidence[role];
    return el(
      "div.earned",
      { "data-role": role },
      el("p", el("strong", `${title}. `), `${meaning} `, linked(evidence.detail), circuitRemark(head, role)),
      el(
        "div.verdict",
        el("b", short(evidence.score)),
        evidenceGauge(role, evidence),
        el("p", referenceKeys(role, evidence)),
      ),
    );
  });
  return rows.length ? rows : el("p.earned.note", "This head passes no role's test. Its scores are below.");
}

/** A row that opens to say what its number means. */
function scoreRow(name, summary, ...explanation) {
  const sorting = sortButton(name, "Sort all heads by this");
  return el("details", el("summary.score", ...summary), el("p.note", explanation, " ", sorting));
}

function roleScore(role, evidence) {
  const { title, meaning, short } = measures.get(role);
  const summary = [
    { class: evidence.earned && "held", "data-role": role },
    el("span", roleMark(role), title),
    evidenceGauge(role, evidence),
    el("span.number", short(evidence.score)),
    evidence.withheld && el("span.withheld", `Passes the threshold, but has no label. ${evidence.withheld}`),
  ];
  return scoreRow(role, summary, `${meaning} ${evidence.detail} `, referenceKeys(role, evidence));
}

function statisticScore(name, value) {
  const { title, meaning, show } = measures.get(name);
  const summary = [{ class: "statistic" }, el("span", title), el("span.number", show(value))];
  return scoreRow(name, summary, meaning);
}

function allScores(head) {
  const roles = Object.keys(report.roles).filter((role) => head.evidence[role]);
  const statistics = Object.keys(report.statistics).filter((name) => isValue(head.statistics[name]));
  const roleRows = roles.map((role) => roleScore(role, head.evidence[role]));
  const statisticRows = statistics.map((name) => statisticScore(name, head.statistics[name]));
  return section(
    "All scores",
    [tickKey("chance", "chance"), tickKey("threshold", "threshold"), " · Open a row for its meaning"],
    el("div.scores", roleRows),
    el("div.scores", statisticRows),
  );
}

/** How many heads look as if they should have a role, and the commonest reason why they do not. */
function withheldRemark(role) {
  const reasons = compact(heads.map((head) => head.evidence[role]?.withheld));
  if (!reasons.length) return null;
  const [commonest] = [...groupBy(reasons, String).values()].sort((a, b) => b.length - a.length);
  const passing = reasons.length === 1 ? "1 head passes" : `${whole(reasons.length)} heads pass`;
  const whose =
    commonest.length === reasons.length ? "The reason" : `The reason for ${commonest.length} of them`;
  return ` ${passing} the threshold without earning the label. ${whose}: “${commonest[0]}”`;
}

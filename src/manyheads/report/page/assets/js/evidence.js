// A head's scores, each against its chance level and the threshold for the label.

function evidenceGauge(role, { score, chance, threshold, earned }) {
  const { least, most } = measures.get(role);
  return gauge(score, { least: least * most, most, strong: earned, ticks: { chance, threshold } });
}

const referenceKeys = ({ chance, threshold }) => [
  chance !== null && tickKey("chance", `chance ${fixed(chance)}`),
  tickKey("threshold", `threshold ${brief(threshold)}`),
];

/** Why a head has its roles. Resting roles are spelled out only where it has no other. */
function earnedRoles(head) {
  const specialities = specialitiesOf(head);
  const rows = (specialities.length ? specialities : head.roles).map((role) => {
    const { title, meaning } = report.roles[role];
    const evidence = head.evidence[role];
    return el(
      "div.earned",
      { "data-role": role },
      el("p", el("strong", `${title}. `), `${meaning} `, linked(evidence.detail), circuitRemark(head, role)),
      el(
        "div.verdict",
        el("b", brief(evidence.score)),
        evidenceGauge(role, evidence),
        el("p", referenceKeys(evidence)),
      ),
    );
  });
  return rows.length ? rows : el("p.earned.note", "It earns no role. Its scores are below.");
}

function allScores(head) {
  const rows = Object.entries(report.roles).map(([role, { title, meaning }]) => {
    const evidence = head.evidence[role];
    if (!evidence) return null;
    const hint = () => [
      el("strong", title),
      el("p", `${meaning} ${evidence.detail}`),
      el("p.note", referenceKeys(evidence)),
    ];
    return el(
      "div.score",
      { class: evidence.earned && "held", "data-role": role, ...hinted(hint) },
      el("span", roleMark(role), title),
      evidenceGauge(role, evidence),
      el("span.number", fixed(evidence.score)),
    );
  });
  const statistics = Object.entries(report.statistics)
    .filter(([name]) => name in head.statistics)
    .map(([name, { title, meaning }]) => figureOf(brief(head.statistics[name]), title, meaning));
  return section(
    "All scores",
    [tickKey("chance", "chance"), tickKey("threshold", "threshold for the label")],
    el("div.scores", rows),
    el("dl.figures", statistics),
  );
}

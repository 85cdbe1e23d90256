// The numbers that can colour the map, each with a scale that fits this model's values.

/** From zero, or evenly about zero if any value is negative. It reaches `reach` at least. */
function linearScale(values, reach) {
  const most = Math.max(reach, ...values.map(Math.abs)) || 1;
  const least = values.some((value) => value < 0) ? -1 : 0;
  const labels = least ? [brief(-most), "0", brief(most)] : ["0", brief(most)];
  return { least, most, labels, level: (value) => value / most };
}

// A few heads matter hundreds of times more than the rest, so a linear scale would show only those.
function importanceScale() {
  const [low, high] = [0.1, 10];
  const level = (weight) => clamp(Math.log(weight / low) / Math.log(high / low), 0, 1);
  return { least: 0, labels: [`≤${low}×`, "mean", `≥${high}×`], level };
}

function measure(group, { title, meaning }, valueOf, reach = 0) {
  const values = heads.map(valueOf).filter(Number.isFinite);
  return { group, title, meaning, valueOf, show: brief, ...linearScale(values, reach) };
}

function roleMeasure(role) {
  const evidence = heads.map((head) => head.evidence[role]).filter(Boolean);
  // Weak scores stay pale: the scale always reaches the threshold, and for a share it reaches 1.
  const threshold = Math.max(...evidence.map((found) => Math.abs(found.threshold)));
  const reach = threshold >= 0.25 ? Math.max(1, threshold) : threshold;
  return measure("Role scores", report.roles[role], (head) => head.evidence[role]?.score, reach);
}

const IMPORTANCE = {
  group: "Importance",
  title: "Importance",
  meaning: "How far the output would move without the head (Fisher estimate), against the mean head.",
  valueOf: (head) => head.weight,
  show: (weight) => `${brief(weight)}× the mean`,
  ...importanceScale(),
};

const measures = new Map([
  ...(ranked.length ? [["importance", IMPORTANCE]] : []),
  ...Object.entries(report.statistics).map(([name, statistic]) => [
    name,
    measure("Statistics", statistic, (head) => head.statistics[name]),
  ]),
  ...Object.keys(report.roles).map((role) => [role, roleMeasure(role)]),
]);

const colourName = () => state.colour ?? measures.keys().next().value;

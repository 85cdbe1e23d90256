// The numbers that colour the map and sort the table, each with a scale that fits this model's values.
// A measure may `label` each cell of the map in place of its roles, and `describe` a head in the tooltip.
// Its `level` is its colour, from -1 to 1, and a stronger colour always means more of what it names.

const LOGARITHMIC_SPAN = 300; // between the palest and the strongest colour

const isValue = (value) => typeof value === "number";

/** From zero, or evenly about zero if any value is negative. It reaches `reach` at least. */
function linearScale(values, reach = 0) {
  const most = Math.max(reach, ...values.filter(isValue).map(Math.abs)) || 1;
  const least = values.some((value) => value < 0) ? -1 : 0;
  const labels = least ? [brief(-most), "0", brief(most)] : ["0", brief(most)];
  return { least, most, labels, level: (value) => value / most };
}

/** From `palest` to `strongest`, either of which may be the larger. */
function logScale(palest, strongest, labels) {
  const level = (value) => clamp(Math.log(value / palest) / Math.log(strongest / palest), 0, 1);
  return { least: 0, labels, level };
}

function roleMeasure(role) {
  const { title, meaning, low } = report.roles[role];
  const valueOf = (head) => head.evidence[role]?.score;
  const evidence = heads.map((head) => head.evidence[role]).filter(Boolean);
  // Weak scores stay pale: the scale always reaches the threshold, and for a share it reaches 1.
  const threshold = Math.max(...evidence.map((found) => Math.abs(found.threshold)));
  const scale = linearScale(heads.map(valueOf), threshold >= 0.25 ? Math.max(1, threshold) : threshold);
  const short = (score) => fixed(score, threshold < 0.1 ? 3 : 2);
  const measure = { group: "Role scores", title, meaning, valueOf, show: short, short, low, ...scale };
  if (!low) return measure;
  // A low score earns this role, so low scores get the strong colour.
  const [palest, strongest] = [3 * threshold, threshold / 2];
  const labels = [`≥${brief(palest)}`, `≤${fixed(strongest, 3)}`];
  return { ...measure, most: palest, ...logScale(palest, strongest, labels) };
}

function statisticMeasure(name) {
  const { title, meaning, unit, logarithmic } = report.statistics[name];
  const valueOf = (head) => head.statistics[name];
  const linear = linearScale(heads.map(valueOf));
  const [palest, strongest] = [linear.most / LOGARITHMIC_SPAN, linear.most];
  const scale = logarithmic ? logScale(palest, strongest, [`≤${brief(Number(palest.toPrecision(1)))}`, brief(strongest)]) : linear;
  // On a logarithmic scale all have the digits of the palest, so that a column of them can be compared.
  const short = logarithmic ? (value) => fixed(value, clamp(Math.ceil(-Math.log10(palest)), 0, 8)) : brief;
  const show = (value) => (unit ? `${short(value)} ${unit}` : short(value));
  return { group: "Statistics", title, meaning, valueOf, show, short, ...scale };
}

const IMPORTANCE = {
  group: "Model",
  title: "Importance",
  meaning: "How far the output would move without the head (Fisher estimate), against the mean head.",
  valueOf: (head) => head.weight,
  show: (weight) => `${brief(weight)}× the mean`,
  short: (weight) => `${brief(weight)}×`,
  // A few heads matter hundreds of times more than the rest, so a linear scale would show only those.
  ...logScale(0.1, 10, ["≤0.1×", "mean", "≥10×"]),
};

// The first one colours the map when the page opens.
const measures = new Map(report.keeps ? keepMeasures() : []);
if (ranked.length) measures.set("importance", IMPORTANCE);
for (const name of Object.keys(report.statistics)) measures.set(name, statisticMeasure(name));
for (const role of Object.keys(report.roles)) measures.set(role, roleMeasure(role));

/** Heads to which the score does not apply come last in either order. */
function inOrder(members, { valueOf }, order) {
  const sign = order === "ascending" ? 1 : -1;
  const scored = members.filter((head) => isValue(valueOf(head)));
  const unscored = members.filter((head) => !isValue(valueOf(head)));
  // Two infinite values differ by NaN, and are equal.
  return [...scored.sort((a, b) => sign * (valueOf(a) - valueOf(b)) || 0), ...unscored];
}

const colourName = () => state.colour ?? measures.keys().next().value;

function measureSelect(id, offered, choose) {
  const option = ([value, { title }]) => el("option", { value }, title);
  const groups = [...groupBy(offered, ([, measure]) => measure.group)];
  const optgroups = groups.map(([label, members]) => el("optgroup", { label }, members.map(option)));
  return el("select", { id, onchange: ({ target }) => choose(target.value) }, optgroups);
}

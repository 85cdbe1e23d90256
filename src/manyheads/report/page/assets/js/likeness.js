// Redundancy: how alike the heads of one layer are.

const LIKENESSES = { pattern: "In where they look", output: "In what they write" };

function likenessMatrix(members, cosines, chosen, size) {
  const cell = size / members.length;
  const pairAt = ({ offsetX, offsetY }) =>
    [offsetY, offsetX].map((offset) => clamp(Math.floor(offset / cell), 0, members.length - 1));
  const canvas = el("canvas", {
    role: "img",
    "aria-label": "The cosine of each pair of heads",
    onpointermove: (event) => {
      const [row, column] = pairAt(event);
      showTooltip(
        event,
        el("strong", fixed(cosines[row][column])),
        el("p", `${members[row].id} and ${members[column].id}`),
      );
    },
    onpointerleave: hideTooltip,
  });
  const context = sizedContext(canvas, size, size);
  cosines.forEach((values, row) =>
    values.forEach((cosine, column) => {
      context.fillStyle = row === column ? themeColour("edge") : cssColour(shade(cosine ?? 0));
      context.fillRect(column * cell, row * cell, cell - 1, cell - 1);
    }),
  );
  const band = el("div.band", { style: { top: `${chosen * cell - 0.5}px` } });
  const axis = (side) => {
    const label = ({ number }, index) =>
      el("span", { style: { "--at": `${(index + 0.5) * cell}px` } }, number);
    const step = Math.ceil(14 / cell);
    return el(
      `div.${side}.positions`,
      members.map(label).filter((_, index) => index % step === 0),
    );
  };
  const style = { "--cell": `${cell}px`, "--margin": "26px" };
  return el("div.heatmap", { style }, axis("columns"), axis("rows"), canvas, band);
}

function headLikeness(head) {
  const likeness = report.wiring?.likeness[head.layer.name];
  if (!likeness || likeness.heads.length < 2) return null;
  const members = likeness.heads.map((id) => headsById.get(id));
  const chosen = members.indexOf(head);
  const size = clamp(byId("panel").clientWidth / 2 - 60, 200, members.length > 16 ? 320 : 240);
  const half = ([kind, title]) => {
    const row = likeness[kind][chosen];
    const [nearest] = range(row.length)
      .filter((index) => index !== chosen)
      .sort((a, b) => row[b] - row[a]);
    return el(
      "div",
      el("h4", title),
      likenessMatrix(members, likeness[kind], chosen, size),
      el("p.note.nearest", "Most like ", headLink(members[nearest].id), `, at ${fixed(row[nearest])}.`),
    );
  };
  return section(
    "How alike the layer's heads are",
    null,
    el("div.halves", Object.entries(LIKENESSES).map(half)),
    el("div.key-row", el("span.note", "Cosine"), colourKey(["−1", "0", "1"], -1)),
  );
}

/** The pairs of the whole model that are most alike in what they write. */
function alikePairs(count) {
  const pairs = Object.values(report.wiring?.likeness ?? {}).flatMap(({ heads: ids, pattern, output }) =>
    ids.flatMap((id, row) =>
      range(row).map((column) => ({
        ids: [ids[column], id],
        pattern: pattern[row][column],
        output: output[row][column],
      })),
    ),
  );
  return pairs.sort((a, b) => b.output - a.output).slice(0, count);
}

// One head's QK and OV circuits, and the heads that it composes with.

const PORT_TITLES = { q: "Queries", k: "Keys", v: "Values" };
const LISTED_PARTNERS = 3;
const inductionCircuits = report.wiring?.induction_circuits ?? [];

/** The head's part in a confirmed induction circuit, to follow the evidence for that role. */
function circuitRemark(head, role) {
  const [own, other, verb] =
    { induction: ["downstream", "upstream", "Fed by"], previous_token: ["upstream", "downstream", "Feeds"] }[
      role
    ] ?? [];
  const partners = inductionCircuits
    .filter((circuit) => circuit.confirmed && circuit[own] === head.id)
    .map((circuit) => circuit[other]);
  const more = partners.length > LISTED_PARTNERS ? ` and ${partners.length - LISTED_PARTNERS} more` : "";
  return partners.length > 0 && linked(` ${verb} ${partners.slice(0, LISTED_PARTNERS).join(", ")}${more}.`);
}

/** The head that this one reads most strongly, and the one that reads it, for the top of its panel. */
function strongestPartners(head) {
  const above = links.filter((link) => link.score > report.wiring.chance);
  const source = above.find((link) => link.to === head);
  const reader = above.find((link) => link.from === head);
  if (!source && !reader) return null;
  const through = (whose, link) => ` through ${whose} ${PORT_TITLES[link.port].toLowerCase()}. `;
  const onclick = () => {
    navigate({ view: "circuits", port: (source ?? reader).port });
    scrollTo(0, 0);
  };
  return el(
    "p.note.strongest-partners",
    source && ["Reads most from ", headLink(source.from.id), `,${through("its", source)}`],
    reader && ["Read most by ", headLink(reader.to.id), `,${through("that head's", reader)}`],
    el("button.text-button", { onclick }, "Show its links"),
  );
}

function spectrum(values) {
  if (!values.length) return null;
  const height = 44;
  const bar = (value, index) => {
    const size = (height * value) / (values[0] || 1);
    const hint = () => [
      el("strong", brief(value)),
      el("p", `Singular value ${index + 1} of ${values.length}`),
    ];
    return svg("rect", { x: index, y: height - size, width: 0.75, height: size, ...hinted(hint) });
  };
  const energy = values.map((value) => value ** 2);
  let rest = 0.9 * sum(energy);
  const needed = energy.findIndex((value) => (rest -= value) <= 0) + 1;
  return el(
    "figure.spectrum",
    svg("svg", { viewBox: `0 0 ${values.length} ${height}`, preserveAspectRatio: "none" }, values.map(bar)),
    el(
      "figcaption",
      values[0]
        ? `${needed} of ${values.length} singular values hold 90% of its squared norm.`
        : "The map is zero.",
    ),
  );
}

function tokenPairs(pairs, caption) {
  const items = pairs.map(([from, to]) => el("li", quoted(from), " → ", quoted(to)));
  return pairs.length > 0 && [el("p.note", caption), el("ul.pairs", items)];
}

function attendedWord({ promotes_attended: raised, suppresses_attended: lowered }) {
  if (raised === null) return null;
  return el(
    "p.note",
    `The word looked at is among the ten that it raises most for ${percent(raised)} of words, `,
    `and among the ten that it lowers most for ${percent(lowered)}.`,
  );
}

function partnerTable(title, ports) {
  const partner = ([id, score]) =>
    el(
      "span.partner",
      headLink(id),
      specialityMarks(headsById.get(id)).slice(0, 1),
      el("span.note", fixed(score, 3)),
    );
  const rows = Object.entries(PORT_TITLES).map(([port, name]) => {
    const listed = (ports[port] ?? [])
      .filter(([, score]) => score > report.wiring.chance)
      .slice(0, LISTED_PARTNERS);
    return listed.length > 0 && el("div", el("span.note", name), listed.map(partner));
  });
  return el(
    "div",
    el("h4", title),
    compact(rows).length ? el("div.partners", rows) : el("p.note", "None above chance."),
  );
}

function approximations() {
  const paragraphs = report.wiring.notes.map((note) => el("p.note", linked(note)));
  return paragraphs.length > 0 && details("What is approximate", paragraphs);
}

function headCircuit({ circuit }) {
  if (!circuit) return null;
  const qk = el(
    "div",
    el("h4", "QK: what it looks for"),
    spectrum(circuit.qk_spectrum),
    tokenPairs(circuit.looks_for, "A token, and the one that it scores highest"),
  );
  const ov = el(
    "div",
    el("h4", "OV: what it writes"),
    spectrum(circuit.ov_spectrum),
    tokenPairs(circuit.writes, "A token looked at, and the one that this raises most"),
    tokenPairs(circuit.suppresses, "A token looked at, and the one that this lowers most"),
    attendedWord(circuit),
  );
  return [
    section(
      "Partners",
      `Composition scores; chance is ${fixed(report.wiring.chance, 3)}`,
      el(
        "div.halves",
        partnerTable("Earlier heads that it reads, through its own", circuit.composes_with),
        partnerTable("Later heads that read it, through their", circuit.feeds),
      ),
    ),
    section(
      "Circuits",
      "From the weights alone, without context",
      el("div.halves", qk, ov),
      approximations(),
    ),
  ];
}

// One head's QK and OV circuits, and the heads that it composes with.

const PORT_TITLES = { q: "Queries", k: "Keys", v: "Values" };
const LISTED_PARTNERS = 3;
const inductionCircuits = survey.wiring?.induction_circuits ?? [];

/** The head's part in a confirmed induction circuit, to follow the evidence for that role. */
function circuitRemark(head, role) {
  const [own, other, verb] =
    { induction: ["downstream", "upstream", "Fed by"], previous_token: ["upstream", "downstream", "Feeds"] }[
      role
    ] ?? [];
  const partners = inductionCircuits
    .filter((each) => each.confirmed && each[own] === head.id)
    .map((each) => each[other]);
  const more = partners.length > LISTED_PARTNERS ? ` and ${partners.length - LISTED_PARTNERS} more` : "";
  return partners.length > 0 && linked(` ${verb} ${partners.slice(0, LISTED_PARTNERS).join(", ")}${more}.`);
}

function spectrum(values) {
  const height = 44;
  const bar = (value, place) => {
    const size = (height * value) / (values[0] || 1);
    const hint = () => [
      el("strong", brief(value)),
      el("p", `Singular value ${place + 1} of ${values.length}`),
    ];
    return svg("rect", { x: place, y: height - size, width: 0.75, height: size, ...hinted(hint) });
  };
  const energy = values.map((value) => value ** 2);
  let rest = 0.9 * sum(energy);
  const needed = energy.findIndex((each) => (rest -= each) <= 0) + 1;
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
  const quoted = (token) => el("bdi.quoted", tokenLabel(token));
  const items = pairs.map(([from, to]) => el("li", quoted(from), " → ", quoted(to)));
  return pairs.length > 0 && [el("p.note", caption), el("ul.pairs", items)];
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
      .filter(([, score]) => score > survey.wiring.chance)
      .slice(0, LISTED_PARTNERS);
    return listed.length > 0 && el("div", el("span.note", name), listed.map(partner));
  });
  return el(
    "div",
    el("h4", title),
    present(rows).length ? el("div.partners", rows) : el("p.note", "None above chance."),
  );
}

function approximations() {
  const { notes } = survey.wiring;
  return (
    notes.length > 0 &&
    el(
      "details.note",
      el("summary", "What is approximate"),
      notes.map((note) => el("p", linked(note))),
    )
  );
}

function headCircuit({ circuit }) {
  if (!circuit) return null;
  const half = (title, values, pairs, caption) =>
    el("div", el("h4", title), values.length > 0 && spectrum(values), tokenPairs(pairs, caption));
  return [
    section(
      "Partners",
      `Composition scores; chance is ${fixed(survey.wiring.chance, 3)}`,
      el(
        "div.halves",
        partnerTable("Earlier heads that it reads, through its own", circuit.composes_with),
        partnerTable("Later heads that read it, through their", circuit.feeds),
      ),
    ),
    section(
      "Circuits",
      "From the weights alone, without context",
      el(
        "div.halves",
        half(
          "QK: what it looks for",
          circuit.qk_spectrum,
          circuit.looks_for,
          "A token, and the one that it scores highest",
        ),
        half(
          "OV: what it writes",
          circuit.ov_spectrum,
          circuit.writes,
          "A token looked at, and the one that this raises most",
        ),
      ),
      approximations(),
    ),
  ];
}

// The Circuits view: the graph, beside the induction circuits and the strongest links.

const LISTED_LINKS = 8;
const MOST_LINKS = 150;

const route = (from, to) => [headLink(from), el("span.note", " → "), headLink(to)];

function inductionTable() {
  const row = ({ upstream, downstream, composition, induction, ablated }) => [
    route(upstream, downstream),
    fixed(composition, 3),
    `${fixed(induction)} → ${fixed(ablated)}`,
  ];
  const listing = (circuits) => table(["Heads", "Composition", "Induction score"], circuits.map(row));
  const confirmed = inductionCircuits.filter((circuit) => circuit.confirmed);
  const others = inductionCircuits.filter((circuit) => !circuit.confirmed);
  const explanation = confirmed.length
    ? "A previous-token head feeds an induction head's keys. Each is confirmed by the fall in the second head's score when the first one's output is replaced by its mean, on a few of the probes."
    : "No previous-token head was confirmed to feed an induction head's keys.";
  return el(
    "section",
    { id: "induction-circuits" },
    el("h3", "Induction circuits"),
    el("p.note", explanation),
    confirmed.length > 0 && listing(confirmed),
    others.length > 0 && details(`${counted(others.length, "candidate")} not confirmed`, listing(others)),
  );
}

function linkTable(port) {
  const { chance } = report.wiring;
  const strongest = links.filter((link) => link.port === port).slice(0, LISTED_LINKS);
  const row = ({ from, to, score }) => [
    route(from.id, to.id),
    gauge(score, { most: strongest[0].score, ticks: { chance } }),
    fixed(score, 3),
  ];
  return [
    el("h3", `Strongest links into ${PORT_TITLES[port].toLowerCase()}`),
    table(["Heads", tickKey("chance", `chance ${fixed(chance, 3)}`), "Score"], strongest.map(row)),
  ];
}

/** What the selected head reads and is read by. Choosing one of them walks on through the graph. */
function selectedLinks() {
  const { head, port } = state;
  const { chance } = report.wiring;
  const ofPort = links.filter((link) => link.port === port);
  const listing = (title, end, partners) => {
    const row = (link) => [
      [
        el("a.head-link", linkTo(link[end], selectInGraph), link[end].id),
        specialityMarks(link[end]).slice(0, 2),
      ],
      gauge(link.score, { most: ofPort[0].score, ticks: { chance } }),
      fixed(link.score, 3),
    ];
    const rows = partners.filter((link) => link.score > chance).slice(0, LISTED_OF_A_HEAD);
    return rows.length
      ? table([title, "", "Score"], rows.map(row))
      : el("p.note", `${title}: none above chance.`);
  };
  const name = PORT_TITLES[port].toLowerCase();
  const sources = ofPort.filter((link) => link.to === head);
  const readers = ofPort.filter((link) => link.from === head);
  return [
    el(
      "header.panel-header",
      el("h2", head.id),
      el("a.head-link", linkTo(head), "Open its panel"),
      el("div.panel-actions", backButton()),
    ),
    el("p.note", roleTitles(head) || "No role"),
    listing(`Its ${name} read`, "from", sources),
    listing(`Read by the ${name} of`, "to", readers),
  ];
}

function circuitsView() {
  const plot = el("div");
  const key = el("p.note.graph-key");
  const selected = el("section", { id: "selected-links", tabindex: -1 });
  const strongest = el("section");
  function draw() {
    const graphHadFocus = plot.contains(document.activeElement);
    const listHadFocus = selected.contains(document.activeElement);
    fill(plot, compositionGraph(plot.clientWidth, state.port, state.linkCount));
    fill(selected, selectedLinks());
    fill(strongest, linkTable(state.port));
    fill(
      key,
      el("span.own", `links of ${state.head.id}`),
      el("span.plain", "the model's strongest links, heavier where further above chance"),
      state.port === "k" && circuitLinks.length > 0 && el("span.circuit", "confirmed induction circuit"),
    );
    if (graphHadFocus) plot.querySelector(".node.selected").focus();
    if (listHadFocus) selected.focus({ preventScroll: true });
  }
  const slider = el("input", { type: "range", min: 5, max: MOST_LINKS, step: 5 });
  slider.addEventListener("input", () => update({ linkCount: slider.valueAsNumber }));
  watch(["linkCount"], () => (slider.value = state.linkCount));
  whenShown("circuits", ["head", "port", "linkCount", "cameFrom"], draw);
  const ports = segmented("Read through", "port", Object.entries(PORT_TITLES));
  const toolbar = el("div.toolbar", ports, el("label.field", "Links shown", slider));
  return [
    intro(
      "How heads feed one another",
      "A later head can read what an earlier one wrote, through its queries, keys or values. Choose a head, by pointer or with the arrow keys, to see its links. Choose it again to open its panel.",
    ),
    el(
      "div.with-aside",
      el("div", toolbar, plot, key, approximations()),
      el("aside", selected, inductionTable(), strongest),
    ),
  ];
}

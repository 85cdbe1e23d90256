// The Circuits view: the graph, beside the induction circuits and the strongest links.

const LISTED_LINKS = 8;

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

function circuitsView() {
  const chosen = { port: "k", count: 20 };
  const [plot, key, strongest] = [el("div"), el("p.note.graph-key"), el("section")];
  function draw() {
    fill(plot, compositionGraph(plot.clientWidth, chosen.port, chosen.count));
    fill(strongest, linkTable(chosen.port));
    fill(
      key,
      el("span.plain", "composition, heavier where it is further above chance"),
      chosen.port === "k" && circuitLinks.length > 0 && el("span.circuit", "confirmed induction circuit"),
    );
  }
  const choose = (field, value) => {
    chosen[field] = value;
    draw();
  };
  const slider = el("input", { type: "range", min: 5, max: 150, step: 5, value: chosen.count });
  slider.addEventListener("input", () => choose("count", slider.valueAsNumber));
  const ports = segmented("Read through", Object.entries(PORT_TITLES), chosen.port, (port) =>
    choose("port", port),
  );
  whenShown("circuits", [], draw);
  return [
    intro(
      "How heads feed one another",
      "A later head can read what an earlier one wrote, through its queries, keys or values. Point at a head to see its own links, and click to open it.",
    ),
    el(
      "div.with-aside",
      el(
        "div",
        el("div.toolbar", ports, el("label.field", "Links shown", slider)),
        plot,
        key,
        approximations(),
      ),
      el("aside", inductionTable(), strongest),
    ),
  ];
}

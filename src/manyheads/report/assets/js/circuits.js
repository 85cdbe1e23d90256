// The Circuits view: the graph, beside the induction circuits and the strongest links.

const LISTED_LINKS = 8;

const route = (from, to) => [headLink(from), el("span.note", " → "), headLink(to)];

function inductionTable() {
  const row = ({ upstream, downstream, composition, induction, ablated, confirmed }) => [
    route(upstream, downstream),
    fixed(composition, 3),
    `${fixed(induction)} → ${fixed(ablated)}`,
    confirmed ? "yes" : el("span.note", "no"),
  ];
  const explanation =
    "A previous-token head feeds an induction head's keys. Each is tested by replacing the first head's output with its mean, and scoring the second again.";
  return el(
    "section",
    { id: "induction-circuits" },
    el("h3", "Induction circuits"),
    el(
      "p.note",
      inductionCircuits.length
        ? explanation
        : "None was found: no previous-token head feeds an induction head's keys.",
    ),
    inductionCircuits.length > 0 &&
      table(["Heads", "Score", "Induction", "Confirmed"], inductionCircuits.map(row)),
  );
}

function linkTable(port) {
  const { chance } = survey.wiring;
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
  const chosen = { port: "k", count: 30 };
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

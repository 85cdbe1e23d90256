// The opening view: what was found, the map, and the panel of the selected head.

function panelHeader(head) {
  const facts = [
    head.rank && `Importance: ${head.rank} of ${whole(ranked.length)}, ${IMPORTANCE.show(head.weight)}`,
    head.layer.shared && `KV head ${head.kv}`,
  ];
  return el(
    "header.panel-header",
    el("h2", el("a", { ...linkTo(head), title: "A link to this head" }, head.id)),
    el("div.badges", [...new Set([...specialitiesOf(head), ...head.roles])].map(roleBadge)),
    el("p.note", compact(facts).join(" · ")),
  );
}

function headPanel() {
  const [summary, details] = [el("div"), el("div")];
  const [pattern, layer] = [patternView(), layerView()];
  const panel = el("article.panel", { id: "panel" }, summary, pattern.node, layer.node, details);
  let latest;

  whenShown("heads", ["head", "text", "theme", "hideFirst"], async () => {
    const { head, text } = state;
    const request = (latest = patternsOf(head.layer, text));
    panel.setAttribute("aria-busy", true);
    const patterns = await request;
    if (request !== latest || panel.clientWidth < NARROWEST) return;
    fill(summary, panelHeader(head), earnedRoles(head));
    pattern.draw(patterns[head.slot]);
    layer.draw(patterns);
    fill(details, allScores(head), headCircuit(head), headLikeness(head));
    panel.dataset.head = head.id;
    panel.setAttribute("aria-busy", false);
  });
  return panel;
}

function headsView() {
  const finding = ({ headline, text }) => el("li", el("h2", headline), el("p", linked(text)));
  return [
    el("ul.findings", { "aria-label": "What was found" }, report.findings.map(finding)),
    el("div.explorer", mapColumn(), headPanel()),
  ];
}

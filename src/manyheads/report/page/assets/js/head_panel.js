// The opening view: what was found, the map, and the panel of the selected head.

function farPastFact(head) {
  const { valueOf, show } = measures.get("far_past");
  const rank = 1 + heads.filter((other) => valueOf(other) > valueOf(head)).length;
  return `Far past: rank ${rank}, estimated at ${show(valueOf(head))}`;
}

function panelHeader(head) {
  const facts = [
    head.rank && `Importance: ${IMPORTANCE.show(head.weight)}, rank ${head.rank} of ${whole(ranked.length)}`,
    head.layer.shared && `KV head ${head.kv}`,
    measures.has("far_past") && farPastFact(head),
  ];
  return el(
    "header.panel-header",
    el("h2", head.id),
    el("div.badges", [...new Set([...specialitiesOf(head), ...head.roles])].map(roleBadge)),
    el("div.panel-actions", backButton(), el("button.text-button", { popovertarget: "share" }, "Share")),
    el("p.note", compact(facts).join(" · ")),
  );
}

function headPanel() {
  const summary = el("div");
  const details = el("div");
  const pattern = patternView();
  const layer = layerView();
  const hasPatterns = report.texts.length > 0;
  const patternNodes = hasPatterns ? [pattern.node, layer.node] : missingPattern();
  const attributes = { id: "panel", tabindex: -1, "aria-label": "The selected head", "aria-busy": true };
  const panel = el("article.panel", attributes, summary, patternNodes, details);
  let latest;

  whenShown("heads", ["head", "text", "theme", "hideSinks", "cameFrom"], async () => {
    const { head, text } = state;
    const request = hasPatterns && patternsOf(head.layer, text);
    latest = request;
    panel.setAttribute("aria-busy", true);
    const patterns = await request;
    if (request !== latest || panel.clientWidth < NARROWEST) return;
    const hadFocus = panel.contains(document.activeElement);
    const isFirst = !panel.dataset.head;
    fill(summary, panelHeader(head), earnedRoles(head), strongestPartners(head), report.keeps && headKeep(head));
    if (hasPatterns) {
      pattern.draw(patterns[head.slot]);
      layer.draw(patterns);
    }
    fill(details, headExamples(head), allScores(head), headCircuit(head), headLikeness(head));
    if (hadFocus && !panel.contains(document.activeElement)) panel.focus({ preventScroll: true });
    // On a phone the panel is below the map, where the reader of a link would not find it.
    if (isFirst && !framed && location.hash && byId("notice").hidden) revealPanel();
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

// Put the page together. A view is offered if the report has its data, and built when it is first opened.

const VIEWS = compact([
  { name: "heads", title: "Heads", build: headsView },
  { name: "table", title: "Table", build: tableView },
  links.length > 0 && { name: "circuits", title: "Circuits", build: circuitsView },
  ranked.length > 0 && { name: "importance", title: "Importance", build: importanceView },
  (relations.length > 0 || report.coreference) && {
    name: "language",
    title: "Language",
    build: languageView,
  },
  !report.cache.absent && { name: "cache", title: "Cache", build: cacheView },
]);

function modelFacts() {
  const kvHeads = sum(layers.map((layer) => layer.groups.size));
  const depth = counted(layers.length, stacks.size > 1 ? "attention layer" : "layer");
  return compact([
    capitalised(report.kind),
    `${counted(heads.length, "head")} in ${depth}`,
    kvHeads < heads.length && counted(kvHeads, "KV head"),
  ]).join(" · ");
}

function footer() {
  const text = report.built_in_text ? "built-in prose" : "the given data";
  return [
    compact([report.notes, report.cache.absent]).map((note) => el("p", linked(note))),
    el(
      "p",
      report.medium === "text"
        ? `Measured by manyheads on ${counted(report.tokens, "token")} of ${text}, and on generated probes.`
        : `Measured by manyheads on ${whole(report.tokens)} ${report.medium === "images" ? "patches" : "frames"} of the given ${report.medium}.`,
    ),
  ];
}

function startViews() {
  const built = new Map();
  const tabs = VIEWS.map(({ name, title }) =>
    el("button", { "data-view": name, onclick: () => navigate({ view: name }) }, title),
  );
  fill(byId("tabs"), tabs);
  watch(["view"], () => {
    hideTooltip();
    tabs.forEach((tab) => tab.setAttribute("aria-current", tab.dataset.view === state.view));
    built.forEach((node, name) => (node.hidden = name !== state.view));
    if (built.has(state.view)) return;
    const node = byId("views").appendChild(el("div.view", { id: `view-${state.view}` }));
    built.set(state.view, node);
    fill(node, VIEWS.find((view) => view.name === state.view).build());
  });
}

fill(byId("facts"), modelFacts());
fill(byId("footer"), footer());

startPage({ ...CHOICES, ...KEYS });
startViews();
startSearch();
watch(["view"], refocusFollowedLink);

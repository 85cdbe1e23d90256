// The picture of a step. Each token's residual stream rises through the layers, and a head is an arrow between two.

const ROUTE = { row: 27, top: 30, bottom: 44, labels: 86, narrowestColumn: 44, mostArrows: 8 };

/** The arrows of the current step, the most important first: {look, effect, changes, isOnPath, writes}. */
function routeArrows() {
  const path = chosenPath();
  if (!path.length) {
    const parts = state.source === null ? chosenWord().parts : partsFrom(state.source);
    const largest = [...parts].sort((one, other) => Math.abs(other.effect) - Math.abs(one.effect));
    return largest.map((part) => ({ ...part, changes: toPart(part.look) }));
  }
  const changesTo = (index) => ({ path: pathNames().slice(0, index + 1).join("_") });
  const taken = path.map((look, index) => ({ look, isOnPath: true, changes: changesTo(index) })).reverse();
  const score = scoreOf(path.at(-1));
  const writers = (listed, writes) =>
    (listed ?? []).filter(({ look, effect }) => look && effect > 0).slice(0, 3).map((writer) => {
      return { ...writer, writes, changes: toWriter(writer.look) };
    });
  return [...taken, ...[...writers(score?.queryWriters, "query"), ...writers(score?.keyWriters, "key")].sort(byEffect)];
}

/** As many of the arrows as have room, and the places that they join. */
function fittedArrows(arrows, width) {
  const mostColumns = Math.max(2, Math.floor((width - ROUTE.labels) / ROUTE.narrowestColumn));
  const most = ROUTE.mostArrows + Math.max(0, pathNames().length - 2);
  const kept = [];
  let places = new Set();
  for (const arrow of arrows) {
    const wider = new Set([...places, arrow.look.from, arrow.look.to]);
    if (kept.length === most || wider.size > mostColumns) continue;
    kept.push(arrow);
    places = wider;
  }
  kept.sort((one, other) => nodes.indexOf(other.look.head) - nodes.indexOf(one.look.head));
  return { arrows: kept, places: [...places].sort((one, other) => one - other) };
}

function arrowShape({ look, effect, changes, isOnPath, writes }, y, xOf, largest, width) {
  const [start, end] = [xOf(look.to), xOf(look.from)];
  const thickness = isOnPath ? 3 : 1 + (4 * Math.abs(effect)) / largest;
  const way = end >= start ? 1 : -1;
  // A head that reads its own token loops out of the stream and back.
  const line =
    start === end
      ? `M${start} ${y + 9}c-26 0-26-11-9-11`
      : `M${start} ${y + 9}q0-11 ${11 * way}-11H${end - 9 * way}`;
  const hint = () => [
    el("b", look.head), " reads ", placed(look.to), " and writes at ", placed(look.from),
    isOnPath ? "." : `. It gives ${signed(effect)} to the ${writes ? `score, through the ${writes}` : "logit"}.`,
  ];
  // The lists beside the picture have the same links, so the keyboard passes over these.
  return svg(
    "a.arrow",
    { ...stepLink(changes), tabindex: -1, ...hinted(hint), class: [isOnPath && "taken", effect < 0 && "lowers"] },
    svg("rect", { x: 0, y: y - ROUTE.row / 2, width, height: ROUTE.row, rx: 5 }),
    svg("text", { x: 4, y: y + 2 }, look.head, writes && svg("tspan", { dx: 5 }, writes)),
    svg("path.line", { d: line, "stroke-width": thickness }),
    svg("path.tip", { d: `M${end - way} ${y - 2}l${-9 * way}-5.5v11z` }),
    svg("circle", { cx: start, cy: y + 9, r: 3 }),
  );
}

function streamShape(place, x, bottom, room) {
  const word = chosenWord();
  const predicts = word?.place === place;
  const cut = (text, letters) => ([...text].length > letters ? `${[...text].slice(0, letters - 1).join("")}…` : text);
  return svg(
    "g.stream",
    svg("path", { d: `M${x} ${bottom}V${ROUTE.top - 8}` }),
    predicts && svg("text.predicted", { x, y: 14 }, cut(tokenLabel(word.token), Math.floor(room / 7.5))),
    svg("text", { x, y: bottom + 16 }, cut(tokenLabel(tokens[place]), Math.floor(room / 7))),
    svg("text.position", { x, y: bottom + 30 }, positionOf(place)),
  );
}

function drawRoute() {
  const box = byId("route");
  box.hidden = false;
  const width = box.clientWidth;
  const { arrows, places } = fittedArrows(routeArrows(), width);
  box.hidden = !arrows.length;
  if (!arrows.length) return;
  const labels = ROUTE.labels + (decoderStart ? 30 : 0);
  const room = (width - labels) / places.length;
  const xOf = (place) => labels + room * (places.indexOf(place) + 0.5);
  const bottom = ROUTE.top + arrows.length * ROUTE.row + 4;
  const largest = Math.max(1e-9, ...arrows.map(({ effect }) => Math.abs(effect ?? 0)));
  const picture = svg(
    "svg",
    { width, height: bottom + ROUTE.bottom - 8, role: "group", "aria-label": "The heads between the tokens' streams" },
    places.map((place) => streamShape(place, xOf(place), bottom, room)),
    arrows.map((arrow, row) => arrowShape(arrow, ROUTE.top + (row + 0.5) * ROUTE.row, xOf, largest, width)),
  );
  const note =
    "Each token has a stream of numbers that rises through the layers, and heads carry things between streams. " +
    `Blue raises the ${state.path ? "score" : "logit"}, and orange lowers it.`;
  fill(box, el("header", el("h3", "The way through the model"), el("p.note", note)), picture);
}

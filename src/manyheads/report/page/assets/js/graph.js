// The composition graph. Heads stand where they do in the map, and a line runs down from writer to reader.

const QUIET_ROW = 13;
const LISTED_OF_A_HEAD = 5; // in each direction

/** Every link that either of its ends lists, the strongest first. */
const links = (() => {
  const found = new Map();
  const add = (from, to, port, score) =>
    found.set(`${from} ${to} ${port}`, { from: headsById.get(from), to: headsById.get(to), port, score });
  for (const { id, circuit } of heads.filter((head) => head.circuit)) {
    for (const port of Object.keys(PORT_TITLES)) {
      circuit.composes_with[port]?.forEach(([other, score]) => add(other, id, port, score));
      circuit.feeds[port]?.forEach(([other, score]) => add(id, other, port, score));
    }
  }
  return [...found.values()].sort((a, b) => b.score - a.score);
})();

const circuitLinks = inductionCircuits
  .filter((circuit) => circuit.confirmed)
  .map((circuit) => ({
    from: headsById.get(circuit.upstream),
    to: headsById.get(circuit.downstream),
    score: circuit.composition,
  }));

/** Layers that hold none of the `joined` heads shrink, which leaves room for the lines. */
function graphLayout(width, joined) {
  // A decoder block runs its self-attention and then its cross-attention.
  const rows = layers.toSorted((a, b) => (a.stack !== "enc") - (b.stack !== "enc") || a.index - b.index);
  const busy = new Set([...joined].map((head) => head.layer));
  const left = stacks.size > 1 ? 58 : 30;
  const across = Math.min((width - left) / widest, 110);
  const tall = clamp((640 - QUIET_ROW * (rows.length - busy.size)) / busy.size, clamp(across, 28, 46), 84);
  const middles = new Map();
  let height = 22;
  for (const layer of rows) {
    const size = busy.has(layer) ? tall : QUIET_ROW;
    middles.set(layer, height + size / 2);
    height += size;
  }
  const x = (number) => left + (number + 0.5) * across;
  return { rows, busy, across, height, x, y: (layer) => middles.get(layer) };
}

/** A joined head's name and mark, or as much of them as a column has room for. */
function nodeFace(head, across) {
  const [mark] = specialityMarks(head);
  const name = head.id.replace(/^\w+\./, "");
  const label = across >= 66 ? name : across >= 44 || (across >= 27 && !mark) ? `H${head.number}` : "";
  const width = label ? 6.6 * label.length + (mark ? 24 : 11) : Math.min(20, across - 1);
  const height = Math.min(20, width);
  const size = Math.min(10, 0.6 * height);
  return [
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: height / 2 }),
    mark &&
      configure(
        mark,
        [],
        [{ x: label ? 6 - width / 2 : -size / 2, y: -size / 2, width: size, height: size }],
      ),
    label && svg("text.middle", { x: mark ? 6 : 0, y: 3.8 }, label),
    !label && !mark && width >= 16 && svg("text.middle", { y: 3.8 }, head.number),
  ];
}

function selectInGraph(head) {
  if (head === state.head) followLink(head);
  else navigate({ head });
}

/** The strongest links above chance into a head and out of it. */
function linksOf(head, candidates) {
  const above = candidates.filter((link) => link.score > report.wiring.chance);
  const strongest = (end) => above.filter((link) => link[end] === head).slice(0, LISTED_OF_A_HEAD);
  return [...strongest("to"), ...strongest("from")];
}

function compositionGraph(width, port, count) {
  const ofPort = links.filter((link) => link.port === port);
  const circuits = port === "k" ? circuitLinks : [];
  const endsOf = (some) => new Set(some.flatMap(({ from, to }) => [from, to]));
  const joined = endsOf([...ofPort.slice(0, count), ...circuits, ...linksOf(state.head, ofPort)]);
  joined.add(state.head);
  const { rows, busy, across, height, x, y } = graphLayout(width, joined);
  const { chance } = report.wiring;
  const strength = (score) => clamp((score - chance) / (ofPort[0].score - chance) || 0, 0, 1);

  function wire({ from, to, score }, look) {
    const rim = (head) => (joined.has(head) ? Math.min(20, across - 1) / 2 : 0);
    const [x0, y0, x1, y1] = [x(from.number), y(from.layer) + rim(from), x(to.number), y(to.layer) - rim(to)];
    // A straight line down one column would seem to stop at every head on its way.
    const bow = x0 === x1 && rows.indexOf(to.layer) - rows.indexOf(from.layer) > 1 ? -0.7 * across : 0;
    const pull = 0.5 * (y1 - y0);
    const d = `M${x0} ${y0}C${x0 + bow} ${y0 + pull} ${x1 + bow} ${y1 - pull} ${x1} ${y1}`;
    return svg("path.link", { d, class: look, style: { "--strength": strength(score) } });
  }

  const wires = svg("g");
  const nodes = new Map();

  /** The links of one head, over the strongest links of the model. */
  function show(head) {
    const own = linksOf(head, ofPort);
    const touches = ({ from, to }) => from === head || to === head;
    const isCircuit = (link) => circuits.some(({ from, to }) => from === link.from && to === link.to);
    const others = ofPort.slice(0, count).filter((link) => !own.includes(link));
    fill(
      wires,
      others.map((link) => !isCircuit(link) && wire(link, "plain")),
      own.map((link) => !isCircuit(link) && wire(link, "own")),
      circuits.map((link) => wire(link, ["circuit", !touches(link) && "faint"])),
    );
    const ends = endsOf([...own, ...circuits.filter(touches)]).add(head);
    nodes.forEach((node, other) => node.classList.toggle("linked", ends.has(other)));
  }

  for (const head of heads) {
    const strongest = (verb, ports) =>
      ports?.[port]?.slice(0, 1).map(([id, score]) => `${verb} ${id}: ${fixed(score, 3)}`);
    const hint = () =>
      headHint(
        head,
        strongest("Reads", head.circuit?.composes_with),
        strongest("Is read by", head.circuit?.feeds),
      );
    const transform = `translate(${x(head.number)} ${y(head.layer)})`;
    const selected = head === state.head;
    const attributes = {
      ...linkTo(head, selectInGraph),
      ...hinted(hint),
      class: selected && "selected",
      tabindex: selected ? 0 : -1,
      "aria-label": [head.id, roleTitles(head)].filter(Boolean).join(", "),
    };
    const node = svg(
      "a.node",
      attributes,
      svg(
        "g",
        { transform, onpointerenter: () => show(head), onpointerleave: () => show(state.head) },
        joined.has(head) ? nodeFace(head, across) : svg("circle", { r: 2.2 }),
      ),
    );
    nodes.set(head, node);
  }
  show(state.head);

  const step = Math.ceil(32 / across);
  return svg(
    "svg.graph",
    { width, height, role: "group", "aria-label": "Composition between heads" },
    range(widest).map(
      (number) => number % step === 0 && svg("text.middle", { x: x(number), y: 12 }, `H${number}`),
    ),
    rows.map((layer) =>
      svg("text", { x: 0, y: y(layer) + 4, class: !busy.has(layer) && "quiet" }, layer.name),
    ),
    wires,
    [...nodes.values()],
  );
}

// A pattern over an image. The picture and the weights stand side by side, since a colour that is laid over a
// picture depends as much on what lies beneath it as on the weight.

const LARGEST_PICTURE = 380;
const PICTURE_GAP = 14;

/** The fewest patches that hold half of what all the patches get. */
function strongerHalf(weights) {
  const strongestFirst = range(weights.length).sort((a, b) => weights[b] - weights[a]);
  let missing = sum(weights) / 2;
  const chosen = new Set();
  for (const patch of strongestFirst) {
    if (missing <= 0) break;
    chosen.add(patch);
    missing -= weights[patch];
  }
  return chosen;
}

/** The edges between these patches and the others. */
function outlineOf(patches, columns, cell) {
  const path = new Path2D();
  for (const patch of patches) {
    const [row, column] = [Math.floor(patch / columns), patch % columns];
    const edge = (x1, y1, x2, y2) => {
      path.moveTo((column + x1) * cell, (row + y1) * cell);
      path.lineTo((column + x2) * cell, (row + y2) * cell);
    };
    if (!patches.has(patch - columns)) edge(0, 0, 1, 0);
    if (!patches.has(patch + columns)) edge(0, 1, 1, 1);
    if (column === 0 || !patches.has(patch - 1)) edge(0, 0, 0, 1);
    if (column === columns - 1 || !patches.has(patch + 1)) edge(1, 0, 1, 1);
  }
  return path;
}

/** A light line with a dark border shows on any picture. */
function strokeOnAnything(context, path, colour, width) {
  context.lineCap = "square";
  for (const [strokeStyle, lineWidth] of [["#000", width + 2], [colour, width]]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke(path);
  }
}

/** Colour each patch by its share of the largest weight. Gives the patches' weights, and the canvas's context. */
function paintPatches(canvas, pattern, query, cell) {
  const { rows, columns } = pattern.media;
  const weights = [...pattern.row(query).subarray(1)].map(weightOf);
  const largest = Math.max(...weights) || 1;
  const context = sizedContext(canvas, columns * cell, rows * cell);
  weights.forEach((weight, patch) => {
    context.fillStyle = cssColour(shade(weight / largest));
    context.fillRect((patch % columns) * cell, Math.floor(patch / columns) * cell, cell, cell);
  });
  return { weights, context };
}

/** Whole pixels, so that no seam shows between patches. */
const patchSize = ({ rows, columns }, side) => Math.max(1, Math.floor(side / Math.max(rows, columns)));

/** The patch under the pointer is the query. Off the image, the class token is. */
function imageView(pattern, pointing, width) {
  const { rows, columns, picture } = pattern.media;
  const cell = patchSize(pattern.media, Math.min((width - PICTURE_GAP) / 2, LARGEST_PICTURE));
  const patchAt = ({ offsetX, offsetY }) => {
    const along = (offset, count) => clamp(Math.floor(offset / cell), 0, count - 1);
    return 1 + along(offsetY, rows) * columns + along(offsetX, columns);
  };
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (step === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    update({ pinned: state.pinned ? clamp(state.pinned + step, 0, rows * columns) : 1 });
  };
  const pointable = {
    role: "img",
    onpointermove: (event) => event.pointerType !== "touch" && pointing.point(patchAt(event)),
    onpointerleave: () => pointing.point(null),
    onclick: (event) => pointing.pin(patchAt(event)),
  };
  const photo = el("canvas.queries", {
    ...pointable,
    tabindex: 0,
    "aria-label": "The image; the arrow keys move among its patches",
    style: { "background-image": `url("${picture}")` },
    onkeydown,
  });
  const heat = el("canvas.weights", { ...pointable, "aria-label": `Attention of ${pattern.head.id} to each patch` });
  const key = el("div");
  const reading = el("p.readout", { "aria-live": "polite" });
  const corner = (patch) => [(patch % columns) * cell, Math.floor(patch / columns) * cell];

  function mark(context, query, top) {
    const [ring, square] = [new Path2D(), new Path2D()];
    if (top !== null) ring.arc(...corner(top).map((at) => at + cell / 2), Math.max(3, cell / 4), 0, 2 * Math.PI);
    if (query > 0) square.rect(...corner(query - 1), cell, cell);
    strokeOnAnything(context, square, "#ff9d2e", 2.5);
    strokeOnAnything(context, ring, "#fff", 2);
  }

  function show(pointed) {
    const query = pointed ?? 0;
    const { weights, context: onHeat } = paintPatches(heat, pattern, query, cell);
    const largest = Math.max(...weights);
    const top = largest ? weights.indexOf(largest) : null;
    const onPhoto = sizedContext(photo, columns * cell, rows * cell);
    strokeOnAnything(onPhoto, outlineOf(strongerHalf(weights), columns, cell), "#fff", cell < 16 ? 1 : 2);
    [onPhoto, onHeat].forEach((context) => mark(context, query, top));
    const share = (weight) => `${brief(100 * weight)}%`;
    fill(key, colourKey(["0", share(largest)]));
    fill(
      reading,
      query ? `The patch at ${pattern.queries[query]}` : "The class token",
      top === null
        ? " looks at no patch."
        : [" looks most at the patch at ", el("strong", pattern.keys[top + 1]), `, with ${share(largest)}.`],
      ` It gives ${query ? "the class token" : "itself"} ${percent(weightOf(pattern.row(query)[0]))}.`,
    );
  }

  const caption = el(
    "figcaption",
    "The ring marks the top patch, and the white outline holds half of the attention to patches. ",
    "Point at a patch to see where it looks, and click or tap to pin it.",
  );
  const pair = el("div.pair", { style: { gap: `${PICTURE_GAP}px` } }, photo, el("div", heat, key));
  return { node: el("figure.picture", reading, pair, caption), show };
}

// A pattern over the image that the model saw, or against the time axis of its sound.

const LARGEST_PICTURE = 420;
const SOUND_MARGIN = 96;

/** The patch under the pointer is the query. Off the image, the class token is. */
function imageView(pattern, pointing, width) {
  const { rows, columns, picture } = pattern.media;
  const cell = Math.min(width, LARGEST_PICTURE) / Math.max(rows, columns);
  const patchAt = (event) => {
    const { left, top } = canvas.getBoundingClientRect();
    const along = (offset, count) => clamp(Math.floor(offset / cell), 0, count - 1);
    return 1 + along(event.clientY - top, rows) * columns + along(event.clientX - left, columns);
  };
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (step === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    update({ pinned: clamp((state.pinned ?? 0) + step, 0, rows * columns) });
  };
  const canvas = el("canvas.queries", {
    tabindex: 0,
    role: "img",
    "aria-label": `Attention of ${pattern.head.id} over the image; the arrow keys move among the patches`,
    style: { "background-image": `url("${picture}")` },
    onkeydown,
    onpointermove: (event) => pointing.point(patchAt(event)),
    onpointerleave: () => pointing.point(null),
    onclick: (event) => pointing.pin(patchAt(event)),
  });
  const caption = el("figcaption", { "aria-live": "polite" });

  function show(pointed) {
    const query = pointed ?? 0;
    const levels = pattern.row(query).subarray(1);
    const strongest = Math.max(1, ...levels);
    const context = sizedContext(canvas, columns * cell, rows * cell);
    const square = (patch) => {
      const [left, top] = [patch % columns, Math.floor(patch / columns)].map((at) => Math.round(at * cell));
      const [right, bottom] = [(patch % columns) + 1, Math.floor(patch / columns) + 1].map((at) => Math.round(at * cell));
      return [left, top, right - left, bottom - top];
    };
    levels.forEach((level, patch) => {
      context.fillStyle = `rgb(0 0 0 / ${0.88 * (1 - level / strongest)})`;
      context.fillRect(...square(patch));
    });
    Object.assign(context, { strokeStyle: "#ff9d2e", lineWidth: 2.5 });
    if (query > 0) context.strokeRect(...square(query - 1));
    fill(
      caption,
      query ? `The patch at ${pattern.queries[query]}` : "The class token",
      ` looks at the bright patches. The brightest gets ${percent(weightOf(strongest), 1)},`,
      ` and the class token ${percent(pattern.firstWeight(query))}. Point at a patch, or click to pin it.`,
    );
  }
  return { node: el("figure.picture", { style: { width: `${columns * cell}px` } }, canvas, caption), show };
}

function loudnessCanvas(loudness, width, height) {
  const canvas = el("canvas", { role: "img", "aria-label": "The loudness of the recording" });
  const context = sizedContext(canvas, width, height);
  const step = width / loudness.length;
  context.fillStyle = "#8a93a3";
  loudness.forEach((level, index) => {
    const bar = Math.max(1, level * height);
    context.fillRect(index * step, (height - bar) / 2, Math.max(1, step - 0.5), bar);
  });
  return canvas;
}

/** A row for each query, over the recording from left to right. */
function soundView(pattern, pointing, fullWidth) {
  const { loudness, seconds_a_step: step } = pattern.media;
  const seconds = loudness.length * step;
  const rows = pattern.queries.length;
  const writing = pattern.head.layer.stack === "cross";
  const width = fullWidth - SOUND_MARGIN - 12;
  const cell = writing ? clamp(420 / rows, 11, 22) : 360 / rows;
  const rowAt = (event) =>
    clamp(Math.floor((event.clientY - canvas.getBoundingClientRect().top) / cell), 0, rows - 1);
  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    update({ pinned: clamp((state.pinned ?? -1) + move, 0, rows - 1) });
  };
  const canvas = el("canvas.queries", {
    tabindex: 0,
    role: "img",
    "aria-label": `Attention of ${pattern.head.id} against time; the arrow keys move among the rows`,
    onkeydown,
    onpointermove: (event) => pointing.point(rowAt(event)),
    onpointerleave: () => pointing.point(null),
    onclick: (event) => pointing.pin(rowAt(event)),
  });
  paintPattern(canvas, pattern, width, rows * cell);

  const interval = [0.2, 0.5, 1, 2, 5, 10].find((each) => (each * width) / seconds >= 44) ?? 10;
  const times = range(Math.floor(seconds / interval) + 1).map((index) => Number((index * interval).toFixed(1)));
  const placed = (side, share, ...label) => el("span", { style: { [side]: `${100 * share}%` } }, label);
  const rowLabels = writing
    ? pattern.queries.map((token, row) => placed("top", (row + 0.5) / rows, el("bdi", tokenLabel(token))))
    : times.map((time) => placed("top", time / seconds, `${time} s`));
  const band = el("div.band", { style: { height: `${cell}px` } });
  const reading = el("p.readout", { "aria-live": "polite" });

  function show(query) {
    band.hidden = query === null;
    band.style.top = `${query * cell}px`;
    if (query === null) return fill(reading, "Point at a row to see where in the recording it listens.");
    const levels = pattern.row(query);
    const strongest = levels.indexOf(Math.max(...levels));
    const who = writing ? ["To predict ", quoted(pattern.queries[query])] : `At ${pattern.queries[query]}`;
    const onSound = percent(Math.min(1, sum([...levels].map(weightOf))));
    fill(reading, who, `, it listens most at ${pattern.keys[strongest]}. The recording gets ${onSound}, and the silence after it the rest.`);
  }
  const ticks = times.map((time) => placed("left", time / seconds, `${time} s`));
  const node = el(
    "figure.sound",
    { style: { "--margin": `${SOUND_MARGIN}px`, width: `${width + SOUND_MARGIN}px` } },
    reading,
    el("div.times", ticks),
    loudnessCanvas(loudness, width, 44),
    el("div.grid", el("div.rows", rowLabels), canvas, band),
  );
  return { node, show };
}

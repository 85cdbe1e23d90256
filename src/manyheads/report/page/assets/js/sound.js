// A pattern against the time axis of a recording. The padding that fills a short one up has a column apart.

const PADDING_WIDTH = 14;
const PADDING_GAP = 8;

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

/** A head that rests on the padding listens nowhere, whichever moment gets the most of what little is left. */
function listening(pattern, query) {
  const levels = pattern.row(query).subarray(0, pattern.media.loudness.length);
  const top = levels.indexOf(Math.max(...levels));
  const padding = pattern.sinkWeight(query);
  const who = pattern.predicted ? ["To predict ", quoted(pattern.queries[query])] : `At ${pattern.queries[query]}`;
  if (padding > 0.5) {
    const rest = `The recording itself gets ${percent(1 - padding)}.`;
    return [who, ", it ", el("strong", "rests on the padding"), ` after the recording. ${rest}`];
  }
  const rest = pattern.sinks.length > 0 && ` The padding after the recording gets ${percent(padding)}.`;
  const weight = `, with ${percent(weightOf(levels[top]))}.`;
  return [who, ", it listens most at ", el("strong", pattern.keys[top]), weight, rest];
}

/** The keys from `first` up to `end`, as a pattern of their own. */
const keysBetween = (pattern, first, end) => ({
  ...pattern,
  keys: pattern.keys.slice(first, end),
  row: (query) => pattern.row(query).subarray(first, end),
  hides: (key) => pattern.hides(first + key),
});

/** A row for each query, over the recording from left to right. */
function soundView(pattern, pointing, fullWidth) {
  const { loudness, seconds_a_step: step } = pattern.media;
  const seconds = loudness.length * step;
  const rows = pattern.queries.length;
  const writing = pattern.head.layer.stack === "cross";
  const padded = pattern.sinks.length > 0;
  const margin = writing && fullWidth > 420 ? 96 : 56;
  const width = fullWidth - margin - (padded ? PADDING_GAP + PADDING_WIDTH : 12);
  const cell = writing ? clamp(420 / rows, 12, 22) : 360 / rows;

  const rowAt = ({ offsetY }) => clamp(Math.floor(offsetY / cell), 0, rows - 1);
  const pointable = {
    role: "img",
    onpointermove: (event) => event.pointerType !== "touch" && pointing.point(rowAt(event)),
    onpointerleave: () => pointing.point(null),
    onclick: (event) => pointing.pin(rowAt(event)),
  };
  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (move === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    update({ pinned: clamp((state.pinned ?? -1) + move, 0, rows - 1) });
  };
  const label = `Attention of ${pattern.head.id} against time; the arrow keys move among the rows`;
  const heard = el("canvas.queries", { ...pointable, tabindex: 0, "aria-label": label, onkeydown });
  paintPattern(heard, keysBetween(pattern, 0, loudness.length), width, rows * cell);
  const padding = padded && el("canvas.padding", { ...pointable, "aria-label": "Attention to the padding" });
  if (padded) paintPattern(padding, keysBetween(pattern, loudness.length), PADDING_WIDTH, rows * cell);

  const interval = [0.2, 0.5, 1, 2, 5, 10].find((each) => (each * width) / seconds >= 44) ?? 10;
  const times = range(Math.floor(seconds / interval) + 1).map((index) => Number((index * interval).toFixed(1)));
  const timeLabels = (side) =>
    times.map((time) => el("span", { style: { [side]: `${(100 * time) / seconds}%` } }, `${time} s`));
  const wordLabel = (token, row) =>
    el("span", { "data-index": row, style: { top: `${(row + 0.5) * cell}px` } }, el("bdi", tokenLabel(token)));
  const rowLabels = writing
    ? el("div.rows", pointing.atTokens, pattern.queries.map(wordLabel))
    : el("div.rows", timeLabels("top"));
  const transcript = writing && tokenRun(pattern.queries, "The transcript; the arrow keys move along it");
  if (writing) makePointable(transcript, pointing);
  const band = el("div.band", { style: { height: `${cell}px` } });
  const reading = el("p.readout", { "aria-live": "polite" });
  const chosenRow = el("canvas.chosen-row", { "aria-hidden": true });

  /** The chosen row lies on the loudness too, since in a long transcript its own place may be out of sight. */
  function drawChosenRow(query) {
    const context = sizedContext(chosenRow, width, 44);
    if (query === null) return;
    context.fillStyle = themeColour("accent");
    const each = width / loudness.length;
    pattern.row(query).subarray(0, loudness.length).forEach((level, key) => {
      context.fillRect(key * each, 44, each, (-44 * level) / 255);
    });
  }

  function show(query) {
    band.hidden = query === null;
    band.style.top = `${query * cell}px`;
    drawChosenRow(query);
    for (const word of node.querySelectorAll("[data-index]")) {
      word.classList.toggle("focus", Number(word.dataset.index) === query);
    }
    const invitation = `Point at a ${writing ? "word" : "row"} to see where in the recording the head listens.`;
    fill(reading, query === null ? invitation : listening(pattern, query));
  }

  const node = el(
    "figure.sound",
    { style: { "--margin": `${margin}px`, "--width": `${width}px`, "--gap": `${PADDING_GAP}px` } },
    el("div.sentence", transcript.node, reading),
    el("div.times", timeLabels("left")),
    el("div.loudness", loudnessCanvas(loudness, width, 44), chosenRow, padded && el("span", "padding")),
    el("div.plot", rowLabels, heard, padding, band),
  );
  return { node, show };
}

// What each head writes, against how much it matters. Both axes are logarithmic.

const MARGINS = { left: 48, right: 14, top: 26, bottom: 46 };

/** A logarithmic axis from `start` to `end` pixels. Zeros stand at its low end. */
function logAxis(values, start, end) {
  const positive = values.filter((value) => value > 0);
  const logs = positive.length ? positive.map(Math.log10) : [0];
  const padding = 0.05 * (Math.max(...logs) - Math.min(...logs)) || 0.3;
  const [low, high] = [Math.min(...logs) - padding, Math.max(...logs) + padding];
  const steps = high - low > 3.5 ? [1] : high - low > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
  const ticks = range(Math.ceil(high) - Math.floor(low) + 1)
    .flatMap((decade) => steps.map((step) => Number(`${step}e${Math.floor(low) + decade}`)))
    .filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
  const every = Math.ceil(ticks.length / (Math.abs(end - start) / 40));
  return {
    ticks: ticks.filter((_, index) => index % every === 0),
    at: (value) => start + ((end - start) * (Math.max(Math.log10(value), low) - low)) / (high - low),
  };
}

/** Names for some points, each on the side where it hides fewest others, and none over another name. */
function pointLabels(named, points, width) {
  const placed = [];
  for (const point of named) {
    const length = 7 * point.head.id.length;
    const hidden = ({ x, y }) =>
      points.filter((other) => Math.abs(other.x - x) < length / 2 + 4 && Math.abs(other.y - y) < 10).length;
    const [best] = [
      [length / 2 + 9, 0],
      [-length / 2 - 9, 0],
      [0, -13],
      [0, 14],
    ]
      .map(([across, down]) => ({ id: point.head.id, x: point.x + across, y: point.y + down }))
      .filter(({ x }) => x - length / 2 > MARGINS.left && x + length / 2 < width)
      .filter(({ x, y }) =>
        placed.every((other) => Math.abs(other.x - x) > length || Math.abs(other.y - y) > 13),
      )
      .sort((a, b) => hidden(a) - hidden(b));
    if (best && !placed.some(({ id }) => id === best.id)) placed.push(best);
  }
  return placed.map(({ id, x, y }) => svg("text.name.middle", { x, y: y + 4 }, id));
}

function writingScatter(width, name, claim) {
  const { title, valueOf } = measures.get(name);
  const height = clamp(width * 0.66, 320, 560);
  const { left, top } = MARGINS;
  const right = width - MARGINS.right;
  const bottom = height - MARGINS.bottom;
  const shown = ranked.filter((head) => Number.isFinite(valueOf(head)));
  const across = logAxis(shown.map(valueOf), left, right);
  const up = logAxis(
    shown.map((head) => head.weight),
    bottom,
    top,
  );
  const points = shown.map((head) => ({ head, x: across.at(valueOf(head)), y: up.at(head.weight) }));
  const exception = points.find(({ head }) => head.id === claim?.exception);
  const selected = points.find(({ head }) => head === state.head);

  const radius = points.length > 400 ? 2.8 : 4.2;
  const dot = ({ head, x, y }) => {
    const hint = () =>
      headHint(head, `${title}: ${brief(valueOf(head))}`, `Importance: ${IMPORTANCE.show(head.weight)}`);
    const look = [
      head.roles.some(isSpeciality) && "specialist",
      head === exception?.head && "exception",
      head === state.head && "selected",
    ];
    return svg(
      "a.point",
      { ...linkTo(head), ...hinted(hint), tabindex: -1, "aria-label": head.id, class: look },
      svg("circle", { cx: x, cy: y, r: radius }),
    );
  };

  function quarters() {
    const edge = (coordinates) => (coordinates[claim.quiet - 1] + coordinates[claim.quiet]) / 2;
    const x = edge(points.map((point) => point.x).sort((a, b) => a - b));
    const y = edge(points.map((point) => point.y).sort((a, b) => b - a));
    return [
      svg("rect.quarter", { x: left, y: top, width: x - left, height: bottom - top }),
      svg("rect.quarter", { x: left, y, width: right - left, height: bottom - y }),
      x - left > 80 && svg("text", { x: left + 8, y: top + 16 }, "writes least"),
      bottom - y > 22 && svg("text.end", { x: right - 8, y: bottom - 8 }, "matters least"),
    ];
  }

  return svg(
    "svg.scatter",
    { width, height, role: "group", "aria-label": `${title} against importance` },
    claim?.quiet > 0 && claim.quiet < points.length && quarters(),
    up.ticks.map((tick) => [
      svg("path.rule", { d: `M${left} ${up.at(tick)}H${right}` }),
      svg("text.end", { x: left - 7, y: up.at(tick) + 4 }, `${tick}×`),
    ]),
    across.ticks.map((tick) => [
      svg("path.frame", { d: `M${across.at(tick)} ${bottom}v4` }),
      svg("text.middle", { x: across.at(tick), y: bottom + 17 }, String(tick)),
    ]),
    svg("path.frame", { d: `M${left} ${bottom}H${right}` }),
    svg("text.title", { x: 0, y: 12 }, "↑ Importance, against the mean head"),
    svg("text.title.end", { x: right, y: height - 6 }, `${title} →`),
    points.toReversed().map(dot),
    pointLabels(compact([selected, exception, points.slice(0, 4)]), points, width),
  );
}

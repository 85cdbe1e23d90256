// Faithfulness by the number of edges, on a logarithmic axis.

function drawCurve() {
  const chart = byId("curve");
  const points = data.circuit.curve.filter((point) => point.edges);
  const box = { left: 36, right: chart.clientWidth - 20, top: 10, bottom: 190 };
  const reach = points.flatMap((point) => [-1, 1].map((side) => point.faithfulness + side * (point.error ?? 0)));
  const [low, high] = [Math.min(0, ...reach), Math.max(1, ...reach)];
  const firstPower = Math.floor(Math.log10(points[0].edges));
  const lastPower = Math.max(Math.log10(points.at(-1).edges), firstPower + 1);
  const x = (edges) => box.left + ((box.right - box.left) * (Math.log10(edges) - firstPower)) / (lastPower - firstPower);
  const y = (value) => box.bottom - ((box.bottom - box.top) * (value - low)) / (high - low);
  const describe = (point) => `${counted(point.edges, "edge")}: ${withError(point.faithfulness, point.error)}`;

  const levels = [0, 0.5, 1].map((value) => [
    svg("line.grid", { x1: box.left, x2: box.right, y1: y(value), y2: y(value) }),
    svg("text", { x: box.left - 8, y: y(value) + 4, "text-anchor": "end" }, String(value)),
  ]);
  const ticks = range(Math.floor(lastPower) - firstPower + 1)
    .map((index) => 10 ** (firstPower + index))
    .map((edges) => svg("text", { x: x(edges), y: box.bottom + 18, "text-anchor": "middle" }, whole(edges)));
  const marks = points.map((point) => {
    const [cx, error] = [x(point.edges), point.error ?? 0];
    return [
      svg("line.line", { x1: cx, x2: cx, y1: y(point.faithfulness - error), y2: y(point.faithfulness + error) }),
      svg("circle", { cx, cy: y(point.faithfulness), r: 3, ...hinted(() => describe(point)) }),
      point.edges === state.edges && svg("circle.ring", { cx, cy: y(point.faithfulness), r: 7 }),
    ];
  });
  chart.setAttribute("height", box.bottom + 42);
  chart.setAttribute("aria-label", points.map(describe).join("; "));
  fill(
    chart,
    levels,
    ticks,
    svg("text", { x: (box.left + box.right) / 2, y: box.bottom + 36, "text-anchor": "middle" }, "Edges"),
    svg("polyline.line", { points: points.map((point) => `${x(point.edges)},${y(point.faithfulness)}`).join(" ") }),
    marks,
  );
}

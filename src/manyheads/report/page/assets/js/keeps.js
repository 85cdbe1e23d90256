// What each KV head of a windowed model keeps: its first and recent tokens exactly, and the rest in few bits or none.

const keptShare = (share) => percent(share, share < 0.1 ? 1 : 0);
const bitsName = (bits) => `${bits[0]}-bit keys and ${bits[1]}-bit values`;

function keepSummary({ window, bits }) {
  if (window === null) return "Keeps every token exactly.";
  const exact = `Keeps the first ${report.keeps.first_tokens} tokens and the last ${whole(window)} exactly`;
  return bits ? `${exact}, and those between as ${bitsName(bits)}.` : `${exact}, and drops those between.`;
}

/** For a cell of the map. A narrow one has room for the bits alone. */
function keepLabel({ window, bits }) {
  const length = window === null ? "all" : window % 1024 ? String(window) : `${window / 1024}k`;
  return el("span.keep", el("span", { class: bits && "optional" }, length), bits && el("b", bits.join("/")));
}

function keepMeasures() {
  const { context, has_bits } = report.keeps;
  const kept = {
    group: "Cache",
    title: "Cache kept",
    meaning:
      `What its KV head holds after ${counted(context, "token")}, against a whole 16-bit cache. ` +
      "A cell gives the recent tokens that are exact" +
      (has_bits ? ", and in bold the bits of older keys/values. Without bits, those are dropped." : "."),
    valueOf: (head) => head.keep.share,
    show: keptShare,
    short: keptShare,
    label: (head) => keepLabel(head.keep),
    describe: (head) => keepSummary(head.keep),
    // A window of a few tokens and one of a few bits differ many times over, and both are small.
    ...logScale(0.01, 1, ["≤1%", "10%", "100%"]),
  };
  const longest = Math.max(...heads.map((head) => head.keep.window));
  const shortest = Math.min(...heads.map((head) => head.keep.window ?? longest));
  const window = {
    group: "Cache",
    title: "Window",
    meaning: "How many recent tokens its KV head keeps exactly.",
    valueOf: (head) => head.keep.window ?? Infinity,
    show: (length) => (length === Infinity ? "the whole context" : counted(length, "token")),
    short: (length) => (length === Infinity ? "all" : whole(length)),
    ...logScale(shortest, 2 * longest, [whole(shortest), `≥${whole(2 * longest)}`]),
  };
  const bits = (noun, index) => ({
    group: "Cache",
    title: `${capitalised(noun)} bits`,
    meaning: `The bits of each number in a ${noun} beyond the window. 0 drops the token, and 16 is a head without a window.`,
    valueOf: ({ keep }) => (keep.window === null ? 16 : (keep.bits?.[index] ?? 0)),
    show: (count) => counted(count, "bit"),
    short: String,
    least: 0,
    labels: ["0", "≥8"],
    level: (count) => Math.min(1, count / 8),
  });
  return Object.entries({ kept, window, ...(has_bits && { key_bits: bits("key", 0), value_bits: bits("value", 1) }) });
}

/** The context from left to right. A part's height is its bits, for keys above and for values below. */
function keepDiagram({ window, bits }) {
  const part = (look, title, widths, remark) => {
    const bar = (width) => el("div.lane", el("div", { style: { height: `${(100 * width) / 16}%` } }));
    return el("div", { class: look }, widths.map(bar), el("strong", title), el("span.note", remark));
  };
  const names = el("div", el("div.lane.note", "Keys"), el("div.lane.note", "Values"));
  if (window === null) return el("div.keep-diagram", names, part("far", "Every token", [16, 16], "exact"));
  return el(
    "div.keep-diagram",
    names,
    part("first", `First ${report.keeps.first_tokens}`, [16, 16], "exact"),
    part(["far", "rounded"], "Far past", bits ?? [0, 0], bits ? `${bits[0]} and ${bits[1]} bits` : "dropped"),
    part("recent", `Last ${whole(window)}`, [16, 16], "exact"),
  );
}

function headKeep(head) {
  const { keep, layer } = head;
  const others = layer.groups.get(head.kv).filter((other) => other !== head);
  const sentences = [
    keepSummary(keep).replace("Keeps", layer.shared ? `KV head ${head.kv} keeps` : "It keeps"),
    layer.sliding_window && `No head of this layer sees beyond ${counted(layer.sliding_window, "token")}.`,
    `After ${counted(report.keeps.context, "token")} that is ${formatBytes(keep.bytes)}, or ${keptShare(keep.share)} of a whole 16-bit cache.`,
    others.length > 0 && `It also serves ${others.map((other) => other.id).join(", ")}.`,
  ];
  const text = el("p.note", { id: "keeps" }, linked(compact(sentences).join(" ")));
  return section("What its cache keeps", null, keepDiagram(keep), text);
}

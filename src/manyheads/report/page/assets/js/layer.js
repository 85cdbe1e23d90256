// All heads of a layer side by side on one text, gathered by the KV head that they read.

const THUMBNAIL_GAP = 12;
const INPUT_NAMES = { text: "text", images: "image", sound: "recording" };

function thumbnail(pattern, size) {
  const { head, queries, keys, media } = pattern;
  const canvas = el("canvas");
  if (media?.picture) paintPatches(canvas, pattern, state.pinned ?? 0, patchSize(media, size));
  else paintPattern(canvas, pattern, size, clamp((size * queries.length) / keys.length, size / 3, size));
  return el(
    "button.thumbnail",
    {
      "data-head": head.id,
      "aria-label": head.id,
      onclick: () => navigate({ head }),
      ...hinted(() => headHint(head)),
    },
    canvas,
    el("span", `H${head.number}`, specialityMarks(head).slice(0, 3)),
  );
}

function layerView() {
  const node = el("div.layer");
  let drawn;
  let latest;

  function redraw(layer, patterns) {
    const across = clamp(Math.round(node.clientWidth / 135), 3, 6) + (layer.heads.length > 18 ? 2 : 0);
    const size = Math.floor((node.clientWidth - THUMBNAIL_GAP * (across - 1)) / across);
    const tiles = (members) =>
      el(
        "div.thumbnails",
        members.map((head) => thumbnail(patterns[head.slot], size)),
      );
    const group = ([kv, members]) => el("div.kv-group", el("h4", `KV head ${kv}`), tiles(members));
    const title = [STACK_TITLES[layer.stack], `layer ${layer.index}`].filter(Boolean).join(" ");
    const sharing = layer.shared
      ? `${counted(layer.heads.length, "head")} on ${counted(layer.groups.size, "KV head")}`
      : `${counted(layer.heads.length, "head")}, each with its own keys and values`;
    const body = layer.shared ? el("div.thumbnails", [...layer.groups].map(group)) : tiles(layer.heads);
    const looker = patterns[0].media?.picture && ` · Where the ${state.pinned ? "pinned patch" : "class token"} looks`;
    fill(node, section(`${capitalised(title)} on this ${INPUT_NAMES[report.medium]}`, [sharing, looker], body));
    node.style.setProperty("--gap", `${THUMBNAIL_GAP}px`);
  }

  function draw(patterns) {
    latest = patterns;
    const { layer } = patterns[0].head;
    const patch = patterns[0].media?.picture && state.pinned;
    const look = [layer.name, patterns[0].textNumber, state.theme, state.hideSinks, node.clientWidth, patch].join();
    if (look !== drawn) redraw(layer, patterns);
    drawn = look;
    for (const tile of node.querySelectorAll(".thumbnail")) {
      tile.setAttribute("aria-pressed", tile.dataset.head === state.head.id);
    }
  }
  watch(["pinned"], () => latest?.[0].media?.picture && node.clientWidth && draw(latest));
  return { node, draw };
}

// Tokens, nodes and lists of effects, as every step shows them.

const placed = (place) => el("span.placed", quoted(tokens[place]), el("span.position", positionOf(place)));

/** A link after which the panel's new content has the focus, so that the keyboard goes on from there. */
function stepLink(changes) {
  return linkAttributes(changes, () => step(changes));
}

function step(changes) {
  navigate(changes);
  byId("panel").focus({ preventScroll: true });
  revealPanel();
}

function roleBadges(head) {
  const badge = (role) => {
    const [title, meaning] = data.role_names[role];
    return el("span.badge", hinted(() => `The test for this role: ${meaning}`), title);
  };
  return (data.roles?.[head] ?? []).map(badge);
}

const NODE_TITLES = { embed: "Embedding", bias: "Biases", rounding: "Rounding" };

function nodeRemark(node) {
  if (node === "embed") return "the token itself";
  if (node === "bias") return "constants in the weights";
  if (node === "rounding") return "the key is cached in few bits";
  return node.startsWith("mixer") ? "mixes tokens without heads" : null;
}

/**
 * Rows of {title, remark, effect, changes}, each with a bar on one scale. A row with `changes` is a link.
 * With `total`, a last row holds what the listed ones leave of it. `beside` are rows that share the scale.
 */
function effectList(rows, { total = null, others = "All others", beside = [] } = {}) {
  const rest = total === null ? 0 : total - sum(rows.map(({ effect }) => effect));
  const all = Math.abs(rest) >= 0.005 ? [...rows, { title: others, effect: rest, isRest: true }] : rows;
  const effects = [...rows, ...beside].map(({ effect }) => effect);
  const scale = { least: Math.min(0, ...effects), most: Math.max(0, ...effects) };
  const row = ({ title, remark, effect, changes, isRest }) =>
    listRow(title, remark, isRest ? el("span") : gauge(effect, scale), signed(effect), changes, isRest && "rest");
  return el("ul.effects", all.map(row));
}

function listRow(title, remark, bar, number, changes, look) {
  const cells = [el("span.what", el("span.title", title), remark && el("span.note", remark)), bar];
  cells.push(el("span.number", number));
  return el("li", { class: look }, changes ? el("a.row", stepLink(changes), cells) : el("div.row", cells));
}

/** A head, an MLP, the embedding or the biases. A head that has a `look` leads to why it looked there. */
function nodeRow({ node, effect, look, attention }, leadTo) {
  if (!isHead(node)) return { title: NODE_TITLES[node] ?? node, remark: nodeRemark(node), effect };
  const title = [el("span", { class: look && "head-link" }, node), roleBadges(node)];
  if (!look) return { title, effect };
  const remark = [`${percent(attention, attention < 0.01 ? 1 : 0)} attention on `, placed(look.to)];
  return { title, remark, effect, changes: leadTo(look) };
}

const lesson = (...text) => el("p.lesson", text);

function sinkNote() {
  const text = "Attention has to go somewhere, so in most models a head with nothing to fetch rests on the first token. ";
  return el("p.note.after", text, "This is called an attention sink, and it says little about your text.");
}

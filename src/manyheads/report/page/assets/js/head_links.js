// Links to a head's panel, and what a head says when it is pointed at.

let followedLink;

function openHead(head, changes = {}) {
  navigate({ view: "heads", head, ...changes });
  revealPanel();
}

/** A link vanishes with the view that it is in, so the keyboard's focus goes on to the panel. */
function followLink(head) {
  followedLink = state.view === "heads" ? undefined : document.activeElement;
  openHead(head);
  byId("panel").focus({ preventScroll: true });
}

/** After Back, someone on the keyboard goes on from the link that they left by, once its view is drawn again. */
function refocusFollowedLink() {
  if (state.view !== "heads") requestAnimationFrame(() => followedLink?.focus({ preventScroll: true }));
}

/** The attributes that make an element a link to a head's panel, or that call `follow` in its place. */
const linkTo = (head, follow = followLink) => ({
  ...linkAttributes({ view: "heads", head }, () => follow(head)),
  "data-head": head.id,
});

const headLink = (id) => el("a.head-link", linkTo(headsById.get(id)), id);

/** One of our own sentences, with its head ids as links and its `commands` as code. */
function linked(text) {
  const parts = text.split(/((?:(?:enc|dec|cross|vision|text)\.)?L\d+H\d+|`[^`]+`)/);
  return parts.map((part) => {
    if (headsById.has(part)) return headLink(part);
    return /^`.+`$/.test(part) ? el("code", part.slice(1, -1)) : part;
  });
}

const headHint = (head, ...lines) => [
  el("strong", head.id),
  head.roles.length > 0 && el("p", roleTitles(head)),
  compact(lines).map((line) => el("p.note", line)),
];

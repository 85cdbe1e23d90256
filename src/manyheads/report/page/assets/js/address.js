// The address holds all that the reader has chosen, so that a link shows the same, and Back retraces their steps.

const framed = window.top !== window;

// Each kind of field has `read`, which gives undefined for what this report lacks, and may have `write`.
const oneOf = (offered) => ({ read: (text) => offered().find((value) => value === text) });
const countUpTo = (most) => ({
  read: (text) => (/^\d+$/.test(text) && text >= 1 && text <= most() ? Number(text) : undefined),
});
const countedFromOne = (most) => ({
  read: (text, values) => countUpTo(() => most(values)).read(text) && Number(text) - 1,
  write: (index) => index + 1,
});

/** By the name in the address. A field may depend on those before it. */
const ADDRESS_FIELDS = {
  view: oneOf(() => VIEWS.map((view) => view.name)),
  text: countedFromOne(() => report.texts.length),
  token: {
    field: "pinned",
    ...countedFromOne(({ head, text }) => tokensOf(head.layer, text).queries.length),
  },
  first: { field: "hideFirst", read: (text) => text === "hidden" || undefined, write: () => "hidden" },
  colour: oneOf(() => [...measures.keys()]),
  role: oneOf(() => Object.keys(report.roles)),
  search: { field: "query", read: (text) => text },
  sort: oneOf(() => [...sortableColumns.keys()]),
  order: oneOf(() => ["ascending", "descending"]),
  through: { field: "port", ...oneOf(() => Object.keys(PORT_TITLES)) },
  links: { field: "linkCount", ...countUpTo(() => MOST_LINKS) },
  writes: { field: "writing", ...oneOf(() => writingMeasures) },
  context: countUpTo(() => LARGEST_COUNT),
  batch: countUpTo(() => LARGEST_COUNT),
  dtype: oneOf(() => report.cache.dtypes ?? []),
  design: oneOf(() => report.cache.designs?.map((design) => design.name) ?? []),
};

/** `#L5H5`, followed by whatever else differs from how the page opens. */
function addressOf(values) {
  const parts = [values.head.id];
  for (const [name, { field = name, write = String }] of Object.entries(ADDRESS_FIELDS)) {
    if (values[field] === OPENING[field]) continue;
    parts.push(new URLSearchParams({ [name]: write(values[field]) }));
  }
  return `#${parts.join("&")}`;
}

/** The choices in an address, and a sentence for each part of it that cannot be shown. */
function readAddress(address) {
  const given = new URLSearchParams(address.slice(1));
  const values = { ...OPENING };
  const problems = [];
  for (const [name, text] of given) {
    if (Object.hasOwn(ADDRESS_FIELDS, name)) continue;
    const head = text ? undefined : findHead(name);
    if (head) values.head = head;
    else if (text) problems.push(`The link has a setting “${name}” that this page does not know.`);
    else problems.push(`This model has no head “${name}”, so the page shows ${values.head.id}.`);
  }
  for (const [name, { field = name, read }] of Object.entries(ADDRESS_FIELDS)) {
    if (!given.has(name)) continue;
    const value = read(given.get(name), values);
    if (value !== undefined) values[field] = value;
    else problems.push(`The link asks for “${name}=${given.get(name)}”, which this report does not have.`);
  }
  return { values, problems };
}

/** The address of a head's panel, with all the reader's other choices. */
function headAddress(head) {
  return addressOf({ ...state, view: "heads", head, pinned: keepsTokens({ head }) ? state.pinned : null });
}

let followedLink;
let written; // the choices that the address bar holds

function showAddress(address, cameFrom = null) {
  const { values, problems } = readAddress(address);
  written = addressOf(values);
  update({ ...values, cameFrom });
  showNotice(problems);
  // Someone on the keyboard goes on from the link that they left by, once its view is drawn again.
  requestAnimationFrame(() => followedLink?.focus({ preventScroll: true }));
}

function showNotice(problems) {
  const sentences = problems.map((problem) => el("p", problem));
  const dismiss = el("button.text-button", { onclick: () => showNotice([]) }, "Dismiss");
  fill(byId("notice"), el("div", sentences), dismiss).hidden = !problems.length;
}

// Browsers refuse a page that rewrites its address too often, as a held key or a dragged slider would.
const MOST_WRITES = 60;
const WRITE_WINDOW_MS = 10_000;
let recentWrites = 0;
let delayedWrite;

function writeAddress() {
  clearTimeout(delayedWrite);
  if (written === addressOf(state)) return;
  written = addressOf(state);
  history.replaceState(history.state, "", written);
  recentWrites += 1;
  setTimeout(() => (recentWrites -= 1), WRITE_WINDOW_MS);
}

function scheduleWrite() {
  clearTimeout(delayedWrite);
  if (recentWrites < MOST_WRITES) writeAddress();
  else delayedWrite = setTimeout(writeAddress, 400);
}

// In a notebook the browser's history is the notebook's, so the page keeps its own steps.
const steps = [];

/** Like `update`, as a step that Back undoes. */
function navigate(changes) {
  if (!changedFields(changes).length) return;
  const staysInView = (changes.view ?? state.view) === state.view;
  const view = VIEWS.find(({ name }) => name === state.view);
  const cameFrom = staysInView || state.view === "heads" ? state.head.id : view.title;
  if (framed) {
    steps.push({ address: addressOf(state), cameFrom: state.cameFrom, scrolled: scrollY });
  } else {
    writeAddress();
    history.pushState({ cameFrom }, "");
  }
  showNotice([]);
  update({ ...changes, cameFrom });
  if (!framed) writeAddress();
}

function goBack() {
  if (!framed) return history.back();
  const { address, cameFrom, scrolled } = steps.pop();
  showAddress(address, cameFrom);
  scrollTo(0, scrolled);
}

const backButton = () =>
  state.cameFrom && el("button.text-button.back", { onclick: goBack }, `← Back to ${state.cameFrom}`);

function followAddress() {
  if (framed) return;
  const show = () => showAddress(location.hash, history.state?.cameFrom);
  show();
  addEventListener("popstate", show);
  watch(Object.keys(OPENING), scheduleWrite);
}

/** A link that is copied or opened in another tab must hold the reader's choices too. */
function followLinks() {
  if (framed) return;
  const carried = Object.keys(OPENING).filter((field) => field !== "head" || stacks.size > 1);
  watch(carried, () => {
    for (const link of document.querySelectorAll(".view:not([hidden]) a[data-head], #footer a")) {
      link.setAttribute("href", headAddress(headsById.get(link.dataset.head)));
    }
  });
}

function startSharing() {
  const field = byId("share-link");
  const status = byId("share-status");
  byId(framed ? "share-framed" : "share-file").hidden = !framed && location.protocol !== "file:";
  byId("share").addEventListener("toggle", ({ newState }) => {
    if (newState !== "open") return;
    field.value = (framed ? "report.html" : location.href.split("#")[0]) + addressOf(state);
    status.textContent = "";
    field.focus();
    field.select();
  });
  byId("share-copy").addEventListener("click", () => {
    field.select();
    // navigator.clipboard is missing on plain HTTP, and barred in many notebooks' frames.
    status.textContent = document.execCommand("copy") ? "Copied." : "Copy the selected link by hand.";
  });
}

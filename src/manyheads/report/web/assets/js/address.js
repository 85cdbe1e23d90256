// The address holds all that the reader has chosen, so that a link shows the same, and Back retraces their steps.

const framed = window.top !== window;

// Each kind of field has `read`, which gives undefined for what this page lacks, and may have `write`.
const oneOf = (offered) => ({ read: (text) => offered().find((value) => value === text) });
const countUpTo = (most) => ({
  read: (text) => (/^\d+$/.test(text) && text >= 1 && text <= most() ? Number(text) : undefined),
});
const countedFromOne = (most) => ({
  read: (text, values) => countUpTo(() => most(values)).read(text) && Number(text) - 1,
  write: (index) => index + 1,
});

/** The page's subject, as in `#L5H5`, followed by whatever else differs from how the page opens. */
function addressOf(values) {
  const { opening, fields, subject } = page;
  const parts = subject ? [subject.write(values[subject.field])] : [];
  for (const [name, { field = name, write = String }] of Object.entries(fields)) {
    if (values[field] === opening[field]) continue;
    parts.push(new URLSearchParams({ [name]: write(values[field]) }));
  }
  return `#${parts.join("&")}`;
}

const addressAfter = (changes) => addressOf({ ...state, ...page.implied(changes), ...changes });

/** The choices in an address, and a sentence for each part of it that cannot be shown. */
function readAddress(address) {
  const { opening, fields, subject } = page;
  const given = new URLSearchParams(address.slice(1));
  const values = { ...opening };
  const problems = [];
  for (const [name, text] of given) {
    if (Object.hasOwn(fields, name)) continue;
    if (text || !subject) problems.push(`The link has a setting “${name}” that this page does not know.`);
    else if (subject.read(name)) values[subject.field] = subject.read(name);
    else {
      const shown = subject.write(values[subject.field]);
      problems.push(`This model has no ${subject.field} “${name}”, so the page shows ${shown}.`);
    }
  }
  for (const [name, { field = name, read }] of Object.entries(fields)) {
    if (!given.has(name)) continue;
    const value = read(given.get(name), values);
    if (value !== undefined) values[field] = value;
    else problems.push(`The link asks for “${name}=${given.get(name)}”, which this page does not have.`);
  }
  return { values, problems };
}

let written; // the choices that the address bar holds

function showAddress(address, cameFrom = null) {
  const { values, problems } = readAddress(address);
  written = addressOf(values);
  update({ ...values, cameFrom });
  showNotice(problems);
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
  // The entry that the reader came in by is never written over, or Back would leave the page.
  if (history.state) history.replaceState(history.state, "", written);
  else history.pushState({ cameFrom: null }, "", written);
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
  const left = page.placeLeft(changes);
  const { name, stepsAgo } = left ? { name: left, stepsAgo: 0 } : (state.cameFrom ?? {});
  const cameFrom = name ? { name, stepsAgo: stepsAgo + 1 } : null;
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

function goBack(count = 1) {
  if (!framed) return history.state && history.go(-count);
  if (!steps.length) return;
  const [{ address, cameFrom, scrolled }] = steps.splice(-count);
  showAddress(address, cameFrom);
  scrollTo(0, scrolled);
}

function backButton() {
  if (!state.cameFrom) return null;
  const { name, stepsAgo } = state.cameFrom;
  return el("button.text-button.back", { onclick: () => goBack(stepsAgo) }, `← Back to ${name}`);
}

function followAddress() {
  if (framed) return;
  const show = () => showAddress(location.hash, history.state?.cameFrom);
  show();
  addEventListener("popstate", show);
  watch(Object.keys(page.opening), scheduleWrite);
}

function startSharing() {
  const field = byId("share-link");
  const status = byId("share-status");
  byId(framed ? "share-framed" : "share-file").hidden = !framed && location.protocol !== "file:";
  byId("share").addEventListener("toggle", ({ newState }) => {
    if (newState !== "open") return;
    field.value = (framed ? byId("share").dataset.file : location.href.split("#")[0]) + addressOf(state);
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

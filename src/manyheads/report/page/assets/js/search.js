// Finding heads by id, layer, role or score, in the words that people use for them.

const LISTED_RESULTS = 8;
const LISTED_SORTS = 2;
const RANKED_SHARE = 0.1; // of the heads, that a search for a high or a low score finds
const FILLER_WORDS = new Set("a all and at attention head in layer look looking of that the with".split(" "));
const ORDER_WORDS = {
  descending: ["most", "more", "high", "highest", "large", "largest", "top", "strongest"],
  ascending: ["least", "less", "low", "lowest", "small", "smallest", "bottom", "weakest"],
};
/** Words for one end of a score. Of the scores that a word could mean, it takes the first that the report has. */
const EVERYDAY_WORDS = [
  { words: ["far", "farthest", "distant", "global", "long", "range", "reach"], names: ["far_past", "distance"] },
  { words: ["local", "near", "nearest", "nearby", "short"], names: ["distance"], order: "ascending" },
  { words: ["unimportant"], names: ["importance"], order: "ascending" },
  { words: ["focused", "sharp"], names: ["entropy"], order: "ascending" },
  { words: ["diffuse", "broad", "uniform"], names: ["entropy"] },
];
const STACK_WORDS = { enc: "enc", encoder: "enc", dec: "dec", decoder: "dec", cross: "cross", vision: "vision", text: "text" };
const HEAD_ID = /\b(?:(?:enc|dec|cross|vision|text)\.)?(?:l\d+h|\d+\.)\d+\b/g;

function clearestFirst(role) {
  const margin = ({ evidence }) => Math.abs(evidence[role].score - evidence[role].threshold);
  return holdersOf(role).toSorted((a, b) => margin(b) - margin(a));
}

/** `Previous-token heads in layer 5` gives the words `previous`, `token` and `l5`. Ids are kept apart. */
function parseQuery(query) {
  const text = query
    .toLowerCase()
    .replace(/(?<![a-z])(l|h)(?:ayers?|eads?)?[\s_-]*(?=\d)(?!\d+\.\d)/g, "$1")
    .replace(/\bl(\d+)[\s.,:_-]+h(?=\d)/g, "l$1h")
    .replace(/\(?\b(\d+)\s*[,:/]\s*(\d+)\b(?!\.\d)\)?/g, "$1.$2")
    .replace(/\b(enc|dec|cross|vision|text)(?:oder)?[\s.]+(?=l\d+h\d|\d+\.\d)/g, "$1.");
  const words = (text.replace(HEAD_ID, " ").match(/[^\s,._-]+/g) ?? [])
    .map((word) => (/^[a-z]{3,}[^s]s$/.test(word) ? word.slice(0, -1) : word))
    .filter((word) => !FILLER_WORDS.has(word));
  return { ids: text.match(HEAD_ID) ?? [], words };
}

const isPosition = (word) => Object.hasOwn(STACK_WORDS, word) || /^(l?\d+h?|h\d+|l|h)$/.test(word);

function isAt(head, word) {
  if (Object.hasOwn(STACK_WORDS, word)) return head.layer.stack === STACK_WORDS[word];
  const [number] = word.match(/\d+/) ?? [];
  if (number === undefined) return true;
  return Number(number) === (word.startsWith("h") ? head.number : head.layer.index);
}

/** An id without its stack fits the encoder, the decoder and cross-attention alike. */
function hasId(head, id) {
  const stack = head.layer.stack && /^(\d|l\d)/.test(id) ? `${head.layer.stack}.` : "";
  return findHead(stack + id) === head;
}

/** The measures whose names hold every word. One that is named in full shuts out the others. */
function measuresNamed(words) {
  const wordsOf = (name) => `${name} ${measures.get(name).title}`.toLowerCase().split(/[\s_]+/);
  // Five letters are a stem, so that `syntax` finds `syntactic`.
  const fits = (word, known) => known.startsWith(word.slice(0, 5));
  const named = [...measures.keys()].filter((name) =>
    words.every((word) => wordsOf(name).some((known) => fits(word, known))),
  );
  const inFull = named.filter((name) => name === words.join("_"));
  return inFull.length ? inFull : named;
}

const isRole = (name) => Object.hasOwn(report.roles, name);

/** The score and the end of it that these words ask for, as `least important` does. A role alone asks for none. */
function rankingNamed(words) {
  const asked = Object.keys(ORDER_WORDS).find((order) => words.some((word) => ORDER_WORDS[order].includes(word)));
  const rest = words.filter((word) => !ORDER_WORDS[asked]?.includes(word));
  if (!rest.length) return null;
  const named = measuresNamed(rest);
  if (!asked && named.some(isRole)) return null;
  const everyday = EVERYDAY_WORDS.find((entry) => entry.words.includes(rest[0]));
  const name = everyday ? everyday.names.find((known) => measures.has(known)) : named[0];
  if (!name) return null;
  // The most local head has the lowest distance, and the most idle one the lowest score.
  const lowIsMost = everyday ? everyday.order === "ascending" : Boolean(measures.get(name).low);
  return { name, order: lowIsMost === (asked === "ascending") ? "descending" : "ascending" };
}

function headsAtOneEnd(candidates, ranking) {
  const scored = candidates.filter((head) => isValue(measures.get(ranking.name).valueOf(head)));
  const few = Math.min(LISTED_RESULTS, Math.ceil(scored.length / 4));
  const count = Math.max(few, Math.round(RANKED_SHARE * scored.length));
  return inOrder(scored, measures.get(ranking.name), ranking.order).slice(0, count);
}

/** The heads that have the roles that these words name, the clearest first. */
function holdersNamed(words) {
  const holdersAmong = (named) => [...new Set(named.filter(isRole).flatMap(clearestFirst))];
  if (words.length && measuresNamed(words).length) return holdersAmong(measuresNamed(words));
  // Words that name no one role may name several, as `induction sink` does.
  const holding = words.map((word) => new Set(holdersAmong(measuresNamed([word]))));
  return heads.filter((head) => holding.every((holders) => holders.has(head)));
}

/** The heads that fit the whole query, which for an empty one is all of them, and the sorts that it suggests. */
function search(query) {
  const { ids, words } = parseQuery(query);
  const names = words.filter((word) => !isPosition(word));
  const fits = (head) =>
    (!ids.length || ids.some((id) => hasId(head, id))) &&
    words.filter(isPosition).every((word) => isAt(head, word));
  const ranking = rankingNamed(names);
  if (ranking) return { heads: headsAtOneEnd(heads.filter(fits), ranking), sorts: [ranking], ranking };
  const sorts = names.length ? measuresNamed(names).map((name) => ({ name, order: null })) : [];
  return { heads: holdersNamed(names).filter(fits), sorts };
}

/** The heads that pass both the search and the filter by role. */
const filteredHeads = () =>
  search(state.query).heads.filter((head) => state.role === null || head.roles.includes(state.role));

function searchOptions(found) {
  const measure = measures.get(found.ranking?.name);
  const headOption = (head) => ({
    label: [
      el("strong", head.id),
      // The roles too, since a head that is unimportant on this text may have a rare job.
      el("span.note", compact([measure?.short(measure.valueOf(head)), roleTitles(head)]).join(" · ")),
    ],
    choose() {
      openHead(head, { query: "" });
      // Beside the map the arrow keys go on from its cell. On a phone the map is now out of sight.
      const next = panelIsBesideMap() ? document.querySelector(`.cell[data-head="${head.id}"]`) : byId("panel");
      next.focus({ preventScroll: true });
    },
  });
  const sortOption = ({ name, order }) => ({
    label: el("span", "Sort all heads by ", el("strong", measures.get(name).title), order === "ascending" && ", lowest first"),
    choose: () => openTable(name, order === usualOrder(name) ? null : order),
  });
  const headOptions = found.heads.slice(0, LISTED_RESULTS).map(headOption);
  const sortOptions = found.sorts.slice(0, LISTED_SORTS).map(sortOption);
  return found.ranking ? [...sortOptions, ...headOptions] : [...headOptions, ...sortOptions];
}

function startSearch() {
  const input = byId("search");
  const results = byId("results");
  let options = [];
  let active = 0;

  function setOpen(open) {
    results.hidden = !open || !state.query.trim();
    input.setAttribute("aria-expanded", !results.hidden);
  }

  function draw() {
    const found = search(state.query);
    options = searchOptions(found);
    setOpen(document.activeElement === input);
    input.setAttribute("aria-activedescendant", `result-${active}`);
    const row = ({ label, choose }, index) => {
      const attributes = { id: `result-${index}`, role: "option", "aria-selected": index === active };
      return el("div", { ...attributes, onclick: choose }, label);
    };
    const unlisted = found.heads.length - LISTED_RESULTS;
    fill(
      results,
      !found.heads.length && el("p.note", `No head matches. Try ${report.opening.head}, layer 0, a role or “least important”.`),
      options.map(row),
      unlisted > 0 && el("p.note", `${counted(unlisted, "more head")} in the map and the table`),
    );
  }

  // The field must keep its focus through a click on a result, or the list would close first.
  results.addEventListener("mousedown", (event) => event.preventDefault());
  // A search is one step for Back, however many letters it has.
  input.addEventListener("input", () => (state.query ? update : navigate)({ query: input.value }));
  input.addEventListener("focus", draw);
  input.addEventListener("blur", () => setOpen(false));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !results.hidden) {
      // The browser would empty the field, and the page would go on to clear a filter.
      event.preventDefault();
      event.stopPropagation();
      return setOpen(false);
    }
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!state.query.trim() || !options.length || !(step || event.key === "Enter")) return;
    event.preventDefault();
    if (!step) return options[active].choose();
    if (!results.hidden) active = (active + step + options.length) % options.length;
    draw();
  });
  watch(["query"], () => {
    if (input.value !== state.query) input.value = state.query;
    active = 0;
    draw();
  });
}

const clearFiltersButton = () =>
  el("button.text-button", { onclick: () => navigate({ role: null, query: "" }) }, "Clear the filter");

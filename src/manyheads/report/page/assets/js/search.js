// Finding heads by id, layer or role.

const LISTED_RESULTS = 8;

function clearestFirst(role) {
  const margin = ({ evidence }) => Math.abs(evidence[role].score - evidence[role].threshold);
  return holdersOf(role).toSorted((a, b) => margin(b) - margin(a));
}

function headsMatching(word) {
  const index = word.match(/^(?:(enc|dec|cross)\.?)?(?:l?(\d+)[h.]?)?(?:h?(\d+))?$/);
  if (index) {
    const [, stack, layer, number] = index;
    const fits = (wanted, actual) => wanted === undefined || Number(wanted) === actual;
    return heads.filter(
      (head) =>
        (!stack || head.layer.stack === stack) && fits(layer, head.layer.index) && fits(number, head.number),
    );
  }
  const named = ([name, { title }]) =>
    name.startsWith(word) || ` ${title.toLowerCase()}`.includes(` ${word}`);
  const roles = Object.entries(report.roles).filter(named);
  return [...new Set(roles.flatMap(([role]) => clearestFirst(role)))];
}

/** The heads that match every word. With no words, that is all of them. */
function searchHeads(query) {
  const [first = heads, ...others] = (query.toLowerCase().match(/\S+/g) ?? []).map(headsMatching);
  const required = others.map((matches) => new Set(matches));
  return first.filter((head) => required.every((matches) => matches.has(head)));
}

function startSearch() {
  const [input, results] = [byId("search"), byId("results")];
  let listed = [];
  let active = 0;

  function choose(head) {
    update({ query: "" });
    openHead(head);
    document.querySelector(`.cell[data-head="${head.id}"]`).focus({ preventScroll: true });
  }

  function draw() {
    const matching = searchHeads(state.query);
    listed = matching.slice(0, LISTED_RESULTS);
    results.hidden = !state.query.trim() || document.activeElement !== input;
    input.setAttribute("aria-expanded", !results.hidden);
    input.setAttribute("aria-activedescendant", `result-${active}`);
    const option = (head, index) =>
      el(
        "div",
        {
          id: `result-${index}`,
          role: "option",
          "aria-selected": index === active,
          onclick: () => choose(head),
        },
        el("strong", head.id),
        el("span.note", roleTitles(head)),
      );
    fill(
      results,
      listed.map(option),
      matching.length > listed.length &&
        el("p.note", `and ${matching.length - listed.length} more, lit in the map`),
      !matching.length && el("p.note", `No head matches. Try ${report.opening.head}, L0 or a role.`),
    );
  }

  // The field must keep its focus through a click on a result, or the list would close first.
  results.addEventListener("mousedown", (event) => event.preventDefault());
  input.addEventListener("input", () => update({ query: input.value }));
  input.addEventListener("focus", draw);
  input.addEventListener("blur", draw);
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (results.hidden || !listed.length || !(step || event.key === "Enter")) return;
    event.preventDefault();
    if (!step) return choose(listed[active]);
    active = (active + step + listed.length) % listed.length;
    draw();
  });
  watch(["query"], () => {
    if (input.value !== state.query) input.value = state.query;
    active = 0;
    draw();
  });
}

// The Table view: every head with every score, sorted by any of them.

// A larger model's other rows are drawn on request.
const FIRST_ROWS = 1024;

const modelOrder = new Map(heads.map((head, index) => [head, index]));
const HEAD_COLUMN = {
  group: "Model",
  title: "Head",
  meaning: "The heads in the model's own order.",
  valueOf: (head) => modelOrder.get(head),
  low: true,
};
const sortableColumns = new Map([["head", HEAD_COLUMN], ...measures]);

const sortName = () => state.sort ?? (measures.has("importance") ? "importance" : "head");
const usualOrder = (name) => (sortableColumns.get(name).low ? "ascending" : "descending");
const sortOrder = () => state.order ?? usualOrder(sortName());
const reverseOrder = () => navigate({ order: sortOrder() === "ascending" ? "descending" : "ascending" });

function openTable(sort, order = null) {
  navigate({ view: "table", sort, order, role: null, query: "" });
  scrollTo(0, 0);
  byId("order").focus({ preventScroll: true });
}

const sortButton = (name, label, order) =>
  el("button.text-button", { onclick: () => openTable(name, order) }, label);

function sortedHeads() {
  const shown = filteredHeads().toSorted((a, b) => modelOrder.get(a) - modelOrder.get(b));
  return inOrder(shown, sortableColumns.get(sortName()), sortOrder());
}

function scoreCell(head, name, { valueOf, short }) {
  const value = valueOf(head);
  const evidence = head.evidence[name];
  const look = [evidence?.earned && "held", evidence?.withheld && "withheld"];
  return el("td", { class: look }, isValue(value) ? short(value) : MISSING);
}

function headRow(head) {
  return el(
    "tr",
    { "data-head": head.id },
    el("th", { scope: "row" }, headLink(head.id)),
    el("td.roles", roleTitles(head)),
    [...measures].map(([name, measure]) => scoreCell(head, name, measure)),
  );
}

function columnHeader(name, { title }) {
  const onclick = () => (name === sortName() ? reverseOrder() : navigate({ sort: name, order: null }));
  return el("th", { scope: "col", "data-column": name }, el("button", { onclick }, title));
}

function tableControls() {
  const sort = measureSelect("sort", sortableColumns, (name) => navigate({ sort: name, order: null }));
  const order = el("button.plain-button", { id: "order", onclick: reverseOrder });
  const roles = Object.keys(report.roles).filter((role) => holdersOf(role).length || role === state.role);
  const role = el(
    "select",
    { id: "role", onchange: () => navigate({ role: role.value || null }) },
    el("option", { value: "" }, "Any"),
    roles.map((value) => el("option", { value }, report.roles[value].title)),
  );
  watch(["sort", "order", "role"], () => {
    sort.value = sortName();
    order.textContent = sortOrder() === "ascending" ? "↑ Lowest first" : "↓ Highest first";
    role.value = state.role ?? "";
  });
  return el("div.table-controls", el("label.field", "Sort by", sort), order, el("label.field", "Role", role));
}

/** Bring the sorted column into sight, beside the column of heads that stays at the left. */
function revealColumn(box, header) {
  const start = box.querySelector("th").getBoundingClientRect().right;
  const { left, right } = header.getBoundingClientRect();
  if (header.cellIndex && (left < start || right > box.getBoundingClientRect().right)) {
    box.scrollLeft += left - start;
  }
}

function tableView() {
  const headers = new Map([...sortableColumns].map(([name, column]) => [name, columnHeader(name, column)]));
  const [headHeader, ...scoreHeaders] = headers.values();
  const header = el("thead", el("tr", headHeader, el("th.roles", { scope: "col" }, "Roles"), scoreHeaders));
  const body = el("tbody");
  const box = el("div.head-table", { id: "head-table" }, el("table", header, body));
  const meaning = el("p.note");
  const status = el("p.note", { id: "table-status", "aria-live": "polite" });
  const rows = new Map();
  let limit = FIRST_ROWS;

  function rowOf(head, sortedIndex) {
    if (!rows.has(head)) rows.set(head, headRow(head));
    const row = rows.get(head);
    row.setAttribute("aria-current", head === state.head);
    row.querySelector("[style]")?.removeAttribute("style");
    const { valueOf, level } = sortableColumns.get(sortName());
    if (level && isValue(valueOf(head))) {
      configure(row.cells[sortedIndex], [], [{ style: shadedStyle(level(valueOf(head))) }]);
    }
    return row;
  }

  function drawAll() {
    limit = heads.length;
    draw();
  }

  function draw() {
    const shown = sortedHeads();
    const sorted = headers.get(sortName());
    headers.forEach((cell) => cell.setAttribute("aria-sort", cell === sorted ? sortOrder() : "none"));
    body.replaceChildren(...shown.slice(0, limit).map((head) => rowOf(head, sorted.cellIndex)));
    const column = sortableColumns.get(sortName());
    fill(meaning, el("strong", `${column.title}. `), column.meaning, withheldRemark(sortName()));
    fill(
      status,
      `${whole(Math.min(shown.length, limit))} of ${counted(heads.length, "head")}. `,
      shown.length > limit && el("button.text-button", { onclick: drawAll }, "Show the rest"),
      shown.length < heads.length && clearFiltersButton(),
    );
    revealColumn(box, sorted);
  }

  whenShown("table", ["sort", "order", "role", "query", "head", "theme"], draw);
  watch(["sort", "order"], () => (box.scrollTop = 0));
  const legend =
    "A bold score earned its label. † marks one that passes the threshold but fails another test, which the head's panel names. A dash means that the score does not apply.";
  return [
    intro("All heads", "Sort by any column, and follow a head to see its patterns."),
    tableControls(),
    el("div.table-caption", meaning, status),
    box,
    el("p.note.table-legend", legend),
  ];
}

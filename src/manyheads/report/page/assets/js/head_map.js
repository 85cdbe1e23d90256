// The layer-by-head map, with its choice of colour and its filter by role.
// A head's column is its number in the original model, so pruning leaves gaps.

const MAP_MARGINS = 31; // the layers' names and the padding, as in map.css
const widest = Math.max(...heads.map((head) => head.number)) + 1;

function colourPicker() {
  const select = measureSelect("colour", measures, (colour) => navigate({ colour }));
  const key = el("div");
  const meaning = el("p.note.meaning");
  watch(["colour", "theme"], () => {
    const name = colourName();
    const measure = measures.get(name);
    select.value = name;
    fill(key, colourKey(measure.labels, measure.least));
    fill(meaning, measure.meaning, withheldRemark(name));
  });
  return [el("div.map-controls", el("label.field", el("span", "Colour by"), select), key), meaning];
}

const panelIsBesideMap = () => byId("panel").offsetLeft > byId("map").offsetWidth;

function mapCell(head) {
  const hint = () => {
    const { title, valueOf, show, describe } = measures.get(colourName());
    const value = valueOf(head);
    return headHint(head, `${title}: ${isValue(value) ? show(value) : "does not apply"}`, describe?.(head));
  };
  const onclick = () => {
    // Beside the map the panel keeps its place, so that one part of it can be compared from head to head.
    if (panelIsBesideMap()) navigate({ head });
    else openHead(head);
  };
  const label = [head.id, roleTitles(head)].filter(Boolean).join(", ");
  return el("button.cell", { "data-head": head.id, "aria-label": label, onclick, ...hinted(hint) });
}

function stackGrid(stack, members, cells) {
  const axis = (number) => el("span.axis", { class: number % 2 === 1 && "odd" }, number);
  const row = (layer) => {
    const byNumber = new Map(layer.heads.map((head) => [head.number, cells.get(head)]));
    const gap = () => el("span.gap", { title: "No head here" });
    return [
      el("span.axis.layer-name", `L${layer.index}`),
      range(widest).map((n) => byNumber.get(n) ?? gap()),
    ];
  };
  return [
    stack && el("h3.stack-title", STACK_TITLES[stack]),
    el("div.grid", el("span.axis.layer-name", "H"), range(widest).map(axis), members.map(row)),
  ];
}

function headMap() {
  const cells = new Map(heads.map((head) => [head, mapCell(head)]));
  const map = el(
    "div.map",
    { id: "map", role: "group", "aria-label": "Heads by layer", style: { "--columns": widest } },
    [...stacks].map(([stack, members]) => stackGrid(stack, members, cells)),
  );

  // Cells are square where there is room, and flatter in a deep model, so that the map stays in view.
  whenShown("heads", [], () => {
    const width = clamp((map.clientWidth - MAP_MARGINS) / widest, 9, 56);
    const height = clamp(
      (560 - 44 * (stacks.size - 1)) / layers.length,
      Math.min(width, 16),
      Math.min(width, 40),
    );
    map.style.setProperty("--cell-width", `${width}px`);
    map.style.setProperty("--cell-height", `${Math.floor(height)}px`);
    map.dataset.room = width < 19 ? "tight" : width < 30 ? "one" : "two";
    map.classList.toggle("wide", width >= 46);
  });

  watch(["colour", "theme"], () => {
    const { valueOf, level } = measures.get(colourName());
    for (const [head, cell] of cells) {
      const applies = isValue(valueOf(head));
      cell.classList.toggle("absent", !applies);
      cell.style.cssText = "";
      if (applies) configure(cell, [], [{ style: shadedStyle(level(valueOf(head))) }]);
    }
  });

  watch(["role", "query", "colour"], () => {
    const { label } = measures.get(colourName());
    const matching = new Set(filteredHeads());
    map.classList.toggle("filtering", matching.size < heads.length);
    for (const [head, cell] of cells) {
      const filtered = head.roles.includes(state.role);
      const specialities = specialitiesOf(head);
      const shown = filtered ? [state.role] : specialities.length ? specialities : head.roles.slice(-1);
      fill(cell, label?.(head) ?? shown.slice(0, 2).map(roleMark));
      cell.classList.toggle("dimmed", !matching.has(head));
    }
  });

  watch(["head"], () => {
    for (const [head, cell] of cells) {
      cell.setAttribute("aria-pressed", head === state.head);
      cell.tabIndex = head === state.head ? 0 : -1;
    }
    if (map.contains(document.activeElement)) cells.get(state.head).focus();
  });
  return map;
}

/** Select the next head along a row or a column, passing over gaps and empty layers. */
function moveInMap(across, down) {
  const { layer, slot, number } = state.head;
  const filled = layers.filter((other) => other.heads.length);
  const distance = (head) => Math.abs(head.number - number);
  const head = across
    ? layer.heads[slot + across]
    : filled[filled.indexOf(layer) + down]?.heads.toSorted((a, b) => distance(a) - distance(b))[0];
  if (head) update({ head });
}

function roleFilter() {
  const roles = Object.keys(report.roles);
  const held = roles.filter((role) => holdersOf(role).length);
  const missing = roles.filter((role) => !held.includes(role));
  const buttons = held.map((role) => {
    const onclick = () => {
      if (state.role === role) return navigate({ role: null });
      navigate({ role, head: state.head.roles.includes(role) ? state.head : clearestFirst(role)[0] });
    };
    return el(
      "button.chip",
      { "data-role": role, onclick },
      roleMark(role),
      report.roles[role].title,
      el("span.count", holdersOf(role).length),
    );
  });
  watch(["role"], () =>
    buttons.forEach((button) => button.setAttribute("aria-pressed", button.dataset.role === state.role)),
  );
  const explanation = el("p.note", { id: "filter-status", "aria-live": "polite" });
  watch(["role", "query", "colour"], () => {
    const { role, query } = state;
    const explained = role !== null && role !== colourName();
    explanation.hidden = role === null && !query.trim();
    fill(
      explanation,
      explained && [
        el("strong", `${report.roles[role].title}. `),
        report.roles[role].meaning,
        withheldRemark(role),
      ],
      ` ${whole(filteredHeads().length)} of ${counted(heads.length, "head")} match. `,
      clearFiltersButton(),
    );
  });
  const titles = missing.map((role) => report.roles[role].title.toLowerCase());
  return [
    el("div.chips", { role: "group", "aria-label": "Filter by role" }, buttons),
    explanation,
    missing.length > 0 && el("p.note", `No head has these roles: ${titles.join(", ")}.`),
  ];
}

function mapColumn() {
  const [controls, meaning] = colourPicker();
  const column = el("aside.map-column", controls, headMap(), meaning, roleFilter());
  // A column taller than the window sticks by its foot, so that all of it can be reached.
  new ResizeObserver(() => column.style.setProperty("--height", `${column.offsetHeight}px`)).observe(column);
  return column;
}

// A shape for each role, so that no role is told by colour. All are drawn in a box of 12 by 12.

const SOLID_MARKS = {
  previous_token: "M1.5 6 9.5 1.5v9z",
  next_token: "M10.5 6 2.5 1.5v9z",
  fixed_offset: "M2.2 2.2h7.6v7.6H2.2z",
  induction: "M6 .6 11.4 6 6 11.4.6 6z",
  rare_token: "M6 .5 7.5 4.2l4 .3-3.1 2.6 1 3.9L6 8.9 2.6 11l1-3.9L.5 4.5l4-.3z",
  sink: "M6 4.4a1.6 1.6 0 1 0 0 3.2 1.6 1.6 0 0 0 0-3.2z",
};

const DRAWN_MARKS = {
  duplicate_token: "M2 4h8M2 8h8",
  syntactic: "M1.8 9C1.8 1.5 10.2 1.5 10.2 9",
  bracket: "M4.2 2H2v8h2.2M7.8 2H10v8H7.8",
  coreference: "M6 1.8 10.5 9.8h-9z",
  name_mover: "M6 1.8v8.4M1.8 6h8.4",
  negative_name_mover: "M2.7 2.7l6.6 6.6M9.3 2.7 2.7 9.3",
  retrieval: "M10.5 6h-9M5 2.5 1.5 6 5 9.5",
  successor: "M1.5 10h3V6h3V2h3",
  alignment: "M2 2l8 8",
  local: "M3 3h6v6H3z",
  idle: "M6 3.2a2.8 2.8 0 1 0 0 5.6 2.8 2.8 0 0 0 0-5.6z",
};

function roleMark(role) {
  const path = SOLID_MARKS[role] ?? DRAWN_MARKS[role];
  const look = [role in SOLID_MARKS ? "solid" : "drawn", !isSpeciality(role) && "resting"];
  return svg(
    "svg.mark",
    { viewBox: "0 0 12 12", width: 12, height: 12, class: look, "aria-hidden": true },
    path ? svg("path", { d: path }) : svg("text", { x: 6, y: 10 }, report.roles[role].title[0]),
  );
}

const roleBadge = (role) =>
  el("span.badge", { class: !isSpeciality(role) && "resting" }, roleMark(role), report.roles[role].title);

const specialityMarks = (head) => specialitiesOf(head).map(roleMark);
const roleTitles = (head) => head.roles.map((role) => report.roles[role].title).join(", ");

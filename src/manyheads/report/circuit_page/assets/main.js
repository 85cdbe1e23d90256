// Fill in the page, and redraw it when the address or the width changes.

function describeCircuit() {
  const { circuit } = data;
  const heldOut = !circuit.measured_on.includes(circuit.chosen_on[0]);
  fill(
    byId("facts"),
    `${whole(circuit.edges)} of ${whole(circuit.total_edges)} edges, through ${counted(circuit.heads.length, "head")}, `,
    el("b", `with a faithfulness of ${fixed(circuit.faithfulness)}`),
    ` on ${counted(circuit.measured_on.length, "prompt")} that they were ${heldOut ? "not " : ""}chosen on. `,
    `The ${data.metric} is ${brief(data.logit_difference)}, and ${brief(data.corrupt_logit_difference)} on the `,
    "corrupted prompts.",
  );
  fill(byId("notes"), data.notes.map((note) => el("p.note", note)));
  fill(byId("go-to"), allNodes.map((node) => el("option", node)));
}

function drawAll() {
  drawGraph();
  drawPanel();
  drawCurve();
}

byId("drawn").max = data.edges.length;
byId("drawn").addEventListener("input", (event) => {
  adjust({ drawn: Number(event.target.value) });
  drawGraph();
  drawPanel();
});
byId("go-to").addEventListener("change", (event) => {
  location.hash = address({ node: event.target.value });
});
addEventListener("hashchange", () => {
  readAddress();
  drawAll();
  // On a phone the panel lies below the graph.
  if (getComputedStyle(byId("panel")).position === "static") byId("panel").scrollIntoView();
});
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) drawAll();
  drawnWidth = innerWidth;
});

describeCircuit();
readAddress();
drawAll();

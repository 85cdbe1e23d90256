// Fill in the page, and redraw each part when what it shows changes.

function describeCircuit() {
  const { circuit } = data;
  const heldOut = !circuit.measured_on.includes(circuit.chosen_on[0]);
  fill(
    byId("facts"),
    `The ${data.metric} is ${brief(data.logit_difference)}, and ${brief(data.corrupt_logit_difference)} on the `,
    `corrupted prompts. The prompts start with ${data.start_token ?? "no special token"}.`,
  );
  fill(
    byId("verdict"),
    el("b", `This circuit ${data.verdict}.`),
    ` It keeps ${whole(circuit.edges)} of ${whole(circuit.total_edges)} edges, through `,
    `${counted(circuit.heads.length, "head")}. Its faithfulness is `,
    el("b", withError(circuit.faithfulness, circuit.faithfulness_error)),
    ` on ${counted(circuit.measured_on.length, "prompt")} that it was ${heldOut ? "not " : ""}chosen on, `,
    "where the whole model has 1.",
  );
  fill(byId("cmd"), `CMD, the area between the curve and 1, is ${fixed(circuit.cmd, 3)}`);
  fill(byId("footer"), data.notes.map((note) => el("p", note)));
  fill(byId("go-to"), allNodes.map((node) => el("option", node)));
}

function describeDrawing() {
  const { edges, faithfulness, error, verdict } = currentDrawing();
  const isAll = edges === data.circuit.edges;
  const count = isAll ? `All ${counted(edges, "edge")}` : `The strongest ${counted(edges, "edge")} that connect`;
  fill(
    byId("drawn-verdict"),
    `${count} are drawn. Their faithfulness is `,
    el("b", withError(faithfulness, error)),
    isAll ? "." : `, so this part alone ${verdict}.`,
  );
  byId("drawn").value = sizes.indexOf(edges);
  byId("drawn").setAttribute("aria-valuetext", counted(edges, "edge"));
}

const stepSize = (step) => update({ edges: sizes[sizes.indexOf(state.edges) + step] ?? state.edges });
const stepText = (step) => update({ text: (state.text + step + data.texts.length) % data.texts.length || 0 });

startPage({
  ...CHOICES,
  shortcuts: {
    g: focusGraph,
    p: () => panel.focus(),
    "-": () => stepSize(-1),
    "+": () => stepSize(1),
    "[": () => stepText(-1),
    "]": () => stepText(1),
  },
  arrows: { "#graph": moveInGraph, "#tokens": moveAlongPrompt },
});

describeCircuit();
byId("drawn").max = sizes.length - 1;
byId("drawn").addEventListener("input", ({ target }) => update({ edges: sizes[target.value] }));
byId("go-to").addEventListener("change", ({ target }) => navigate({ node: target.value }));
byId("save").addEventListener("click", saveGraph);
watch(["edges"], describeDrawing);
watch(["node"], () => (byId("go-to").value = state.node));
watch(["node", "edges", "width"], drawGraph);
watch([...Object.keys(CHOICES.opening), "cameFrom", "theme", "width"], drawPanel);
watch(["edges", "width"], drawCurve);

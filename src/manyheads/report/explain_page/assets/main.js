// Start the page, and draw the step that the reader is at.

startPage({
  opening: { word: 0, source: null, path: data.focus ?? "" },
  fields: {
    word: countedFromOne(() => words.length),
    source: { read: (text) => (words.length && /^\d+$/.test(text) && text < tokens.length ? Number(text) : undefined) },
    path: { read: (text) => (text.split("_").every(lookNamed) ? text : undefined) },
  },
  shortcuts: {
    "[": () => moveInAnswer(-1),
    "]": () => moveInAnswer(1),
    d: () => step(oneStepDown()),
    u: () => step(oneStepUp()),
  },
  arrows: {
    ".words": (across, down) => moveInAnswer(across + down),
    ".sources": (across, down) => moveInText(across + down),
  },
  escape: () => navigate(oneStepUp()),
});

/** The steps so far. Each but the last leads back to itself. */
function trail() {
  const names = pathNames();
  const stops = compact([
    words.length > 0 && { label: ["Why ", quoted(chosenWord().token)], changes: toWord(state.word) },
    state.source !== null && { label: ["from ", placed(state.source)], changes: toSource(state.source) },
    chosenPath().map(({ head }, index) => ({ label: head, changes: { path: names.slice(0, index + 1).join("_") } })),
  ]);
  const item = ({ label, changes }, index) =>
    index === stops.length - 1
      ? el("li", { "aria-current": "step" }, label)
      : el("li", el("a.head-link", stepLink(changes), label));
  const down = oneStepDown();
  const onward = changedFields(down).length > 0 && el("a.text-button", stepLink(down), "Follow the largest ↓");
  return el("nav.trail", { "aria-label": "Steps" }, el("ol", stops.map(item)), onward);
}

function drawPanel() {
  const look = chosenLook();
  const word = chosenWord();
  const content = look ? lookPanel(look) : state.source === null ? wordPanel(word) : sourcePanel(word, state.source);
  fill(byId("panel"), trail(), content);
}

function drawFooter() {
  const kept = sum(words.map(({ parts }) => parts.length));
  const all = sum(words.map((word) => word.all_parts));
  const paragraphs = [
    [
      el("b", "These are direct effects. "),
      "Each is what one part writes straight into the logit or the score, with every norm's scale and every attention ",
      "pattern held as it was. What a head does through later heads and MLPs is counted as theirs, so a head can ",
      "matter and show little here. Nor is an effect what removing the head would change, since others may make up ",
      "for it: ", el("code", "manyheads trace"), " measures that. A source is the place that was read, and its stream ",
      "may by then hold things from other tokens.",
    ],
    [
      el("b", "What this page left out. "),
      all > 0 && `Of the ${whole(all)} effects of one head from one token it keeps the ${whole(kept)} largest. `,
      `It splits ${counted(Object.keys(data.scores).length, "score")}, those to which the largest effects lead, and `,
      "lists only the largest writers and rivals of each. Every total counts all parts. ",
      data.roles ? "Roles are measured on other text, as in inspect." : "The heads' roles were not measured.",
    ],
    ...data.notes,
  ];
  fill(byId("footer"), paragraphs.map((paragraph) => el("p", paragraph)));
}

byId("facts").textContent = `${counted(tokens.length, "token")} · ${counted(heads.length, "head")} · direct effects`;
startAnswer();
startText();
watch(["word", "source", "path"], drawPanel);
watch(["word", "source", "path", "width"], drawRoute);
drawFooter();

// The answer, whose words can be chosen, and the text, which is coloured by what the current step is about.

function startAnswer() {
  byId("answer").hidden = words.length < 2;
  if (words.length < 2) return;
  const { spans, node } = tokenRun(words.map(({ token }) => token), "The answer");
  const hint = ({ probability }) => () => `Probability ${percent(probability)}`;
  spans.forEach((span, index) => {
    const onclick = () => navigate(toWord(index));
    configure(span, [], [{ role: "option", id: `word-${index}`, onclick, ...hinted(hint(words[index])) }]);
  });
  configure(node, ["words"], [{ role: "listbox", "aria-orientation": "horizontal", tabindex: 0 }]);
  fill(byId("answer"), el("header", el("h3", "The answer"), el("p.note", "Choose a word.")), node);
  watch(["word"], () => {
    spans.forEach((span, index) => span.setAttribute("aria-selected", index === state.word));
    node.setAttribute("aria-activedescendant", `word-${state.word}`);
    reveal(node, spans[state.word]);
  });
}

/** What the text shows now: {caption, key, level(place), hint(place), choose(place), readable(place), from, to, inSight}. */
function textView() {
  const look = chosenLook();
  return look ? attentionView(look) : sourcesView(chosenWord());
}

function sourcesView(word) {
  const largest = Math.max(1e-3, ...word.by_source.map(Math.abs));
  return {
    caption: ["What each token gave to ", quoted(word.token), ". Choose one."],
    key: colourKey([fixed(-largest, 1), "0", signed(largest, 1)], -1),
    level: (place) => (word.by_source[place] ?? 0) / largest,
    hint: (place) => `${signed(word.by_source[place] ?? 0)} to the logit`,
    choose: toSource,
    readable: (place) => data.masked || place <= word.place,
    from: word.place,
    to: state.source,
    inSight: state.source ?? Math.max(0, word.by_source.indexOf(Math.max(...word.by_source))),
  };
}

function attentionView(look) {
  const rivals = new Map((scoreOf(look)?.rivals ?? []).map((rival) => [rival.look.to, rival]));
  const start = keyStart(look.head);
  const isEncoders = /^(enc|cross)\./.test(look.head);
  const end = isEncoders ? decoderStart : data.masked ? tokens.length : look.from + 1;
  return {
    caption: ["Where ", el("b", look.head), " looks most from ", placed(look.from), "."],
    key: colourKey(["0", "25%", "100%"]),
    level: (place) => Math.sqrt(rivals.get(place)?.attention ?? 0),
    hint: (place) => (rivals.has(place) ? `${percent(rivals.get(place).attention, 1)} of the attention` : null),
    choose: (place) => toRival(lookOf(look.head, look.query, place - start)),
    readable: (place) => place >= start && place < end,
    from: look.from,
    to: look.to,
    inSight: look.to,
  };
}

function startText() {
  const { spans, node } = tokenRun(tokens, "The text");
  const caption = el("p.note");
  const key = el("div");
  let view;
  spans.forEach((span, place) => {
    const onclick = () => view.readable(place) && navigate(view.choose(place));
    const hint = () => [placed(place), " ", view.readable(place) ? view.hint(place) : "cannot be read from there"];
    configure(span, [], [{ role: "option", id: `token-${place}`, onclick, ...hinted(hint) }]);
    if (tokens[place].endsWith("↵")) span.after(el("br"));
  });
  if (decoderStart) spans[decoderStart].before(el("span.side.note", { role: "presentation" }, "The decoder's tokens"));
  configure(node, ["sources"], [{ role: "listbox", "aria-orientation": "horizontal", tabindex: 0 }]);
  const marks = el("p.note.marks", el("span.token.from", "reads"), " ", el("span.token.to", "is read"));
  fill(byId("text"), el("header", el("h3", "The text"), caption), node, el("div.keys", marks, key));

  watch(["word", "source", "path", "theme"], () => {
    view = textView();
    fill(caption, view.caption);
    fill(key, view.key);
    spans.forEach((span, place) => {
      const level = view.readable(place) ? view.level(place) : 0;
      span.removeAttribute("style");
      if (Math.abs(level) > 0.015) configure(span, [], [{ style: shadedStyle(level) }]);
      span.classList.toggle("unread", !view.readable(place) && place !== view.from);
      span.classList.toggle("from", place === view.from);
      span.classList.toggle("to", place === view.to);
      span.setAttribute("aria-selected", place === view.to);
    });
    node.setAttribute("aria-activedescendant", `token-${view.to ?? view.from}`);
    reveal(node, spans[view.inSight]);
  });
}

function moveInText(by) {
  const view = textView();
  const place = view.to === null ? view.inSight : view.to + by;
  if (place >= 0 && place < tokens.length && view.readable(place)) update(view.choose(place));
}

function moveInAnswer(by) {
  if (words.length) update(toWord(clamp(state.word + by, 0, words.length - 1)));
}

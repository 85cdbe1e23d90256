// The passages of the measured text in which the selected head matters most.

function examplePassage({ tokens, query, key, attention, output_start }) {
  const { node, spans } = tokenRun(tokens);
  configure(spans[key], [], [{ style: shadedStyle(Math.sqrt(attention)) }]);
  spans[query].classList.add("focus");
  if (output_start === null) return node;
  const run = (from, to) => el("p.run", { dir: directionOf(tokens.slice(from, to)) }, spans.slice(from, to));
  const [source, output] = [run(0, output_start - 1), run(output_start)];
  return el("div.two-runs", el("span.note", "Source"), source, el("span.note", "Output"), output);
}

function movedTokens(verb, tokens) {
  return tokens.length > 0 && [` It ${verb}`, tokens.map((token) => [" ", quoted(token)]), "."];
}

function exampleCaption({ tokens, query, key, attention, effect, promotes, suppresses, answer }) {
  const loss = answer === null ? "the loss" : ["the loss on ", quoted(answer)];
  return el(
    "p.note",
    [quoted(tokens[query]), " looks at ", quoted(tokens[key]), ` with ${percent(attention)}.`],
    effect !== null && [" Without the head, ", loss, ` changes by an estimated ${signed(effect, 2)} nats.`],
    movedTokens("promotes", promotes),
    movedTokens("suppresses", suppresses),
  );
}

function headExamples({ examples }) {
  if (report.data_left_out && report.medium === "text") {
    const advice = "The page holds no passages of the data that was measured. `--show-data` puts them in.";
    return section("Where it matters most", null, el("p.note", linked(advice)));
  }
  if (!examples.length) return null;
  const items = examples.map((example) => el("li", examplePassage(example), exampleCaption(example)));
  const source = report.built_in_text ? "the built-in prose" : "your data";
  return section("Where it matters most", `Passages from ${source}`, el("ul.examples", items));
}

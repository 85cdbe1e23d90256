// The passages of the measured text in which the selected head matters most.

function examplePassage({ tokens, query, key, attention }) {
  const { node, spans } = tokenRun(tokens);
  configure(spans[key], [], [{ style: shadedStyle(Math.sqrt(attention)) }]);
  spans[query].classList.add("focus");
  return node;
}

function exampleCaption({ tokens, query, key, attention, effect, promotes, answer }) {
  const loss = answer === null ? "the loss" : ["the loss on ", quoted(answer)];
  return el(
    "p.note",
    [quoted(tokens[query]), " looks at ", quoted(tokens[key]), ` with ${percent(attention)}.`],
    effect !== null && [" Without the head, ", loss, ` changes by an estimated ${signed(effect, 2)} nats.`],
    promotes.length > 0 && [" It promotes ", promotes.map((token) => [quoted(token), " "])],
  );
}

function headExamples({ examples }) {
  if (!examples?.length) return null;
  const items = examples.map((example) => el("li", examplePassage(example), exampleCaption(example)));
  const source = report.built_in_text ? "the built-in prose" : "your data";
  return section("Where it matters most", `Passages from ${source}`, el("ul.examples", items));
}

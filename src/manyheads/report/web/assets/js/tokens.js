// A text as a run of tokens that reads as it was written.

const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;
const SPECIAL_TOKEN = /^\s*(<.+>|\[.+\])$/;

/** That of most letters. `dir="auto"` goes by the first, which is often in a token such as `<s>`. */
function directionOf(tokens) {
  const ordinary = tokens.filter((token) => !SPECIAL_TOKEN.test(token));
  const letters = ordinary.join("").match(/\p{L}/gu) ?? [];
  return 2 * letters.filter((letter) => RIGHT_TO_LEFT.test(letter)).length > letters.length ? "rtl" : "ltr";
}

function tokenRun(tokens, label) {
  const span = (token, index) => {
    const look = [SPECIAL_TOKEN.test(token) && "special", RIGHT_TO_LEFT.test(token) && "rtl"];
    return el("span.token", { "data-index": index, class: look }, token);
  };
  const spans = tokens.map(span);
  return { spans, node: el("p.run", { dir: directionOf(tokens), "aria-label": label }, spans) };
}

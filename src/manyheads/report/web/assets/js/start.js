// What a page calls first: to read its data, and to set the frame going.

const embeddedData = () => JSON.parse(byId("data").textContent);

/** The bytes of one of the `arrays` that the page was rendered with. */
async function embeddedArray(name) {
  const text = atob(byId(`array-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** Fill `state` from the address, and start the theme, Back, sharing and the keyboard. Then a page may `watch`. */
function startPage({
  opening, // each field of `state` that the address holds, as it is when the page opens
  fields, // by the name in the address: {field, read(text, values), write(value)}, as `oneOf` gives
  subject = null, // the same for one field that is written first and bare, as in #L5H5
  implied = () => ({}), // the changes that others bring with them, such as a choice that no longer applies
  placeLeft = () => null, // the name of the place that a `navigate` leaves, for `backButton`
  shortcuts = {}, // by key
  arrows = {}, // by the selector of the focused part: (across, down) => {}
  escape = () => {},
}) {
  Object.assign(page, { opening, fields, subject, implied, placeLeft, shortcuts, arrows, escape });
  Object.assign(state, opening);
  followTheme();
  followWidth();
  followAddress();
  startSharing();
  startKeyboard();
}

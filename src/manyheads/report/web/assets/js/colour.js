// Colour scales. They vary in lightness, and in hue only between blue and orange, which colour-blind readers keep.

const RAMPS = {
  light: {
    positive: ["#f0f2f6", "#c9dbf3", "#88b0e6", "#4179d0", "#1f4799", "#13265a"],
    negative: ["#f0f2f6", "#f8dcbf", "#f0b070", "#d57a20", "#9c4d0b", "#5e2c06"],
  },
  dark: {
    positive: ["#1e222b", "#203a63", "#2a5ca8", "#5590e2", "#9cc4f7", "#e6f1ff"],
    negative: ["#1e222b", "#52341a", "#925217", "#d4822c", "#f4b877", "#ffeedb"],
  },
};

const channels = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
const cssColour = (rgb) => `rgb(${rgb.join(" ")})`;
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** The colour of a level from -1 to 1, as [red, green, blue]. */
function shade(level) {
  const stops = RAMPS[state.theme][level < 0 ? "negative" : "positive"];
  const index = Math.min(Math.abs(level), 1) * (stops.length - 1);
  const below = Math.min(Math.floor(index), stops.length - 2);
  const [from, to] = [channels(stops[below]), channels(stops[below + 1])];
  return from.map((value, channel) => Math.round(value + (to[channel] - value) * (index - below)));
}

/** A level's background, with an ink that can be read on it. */
function shadedStyle(level) {
  const [red, green, blue] = shade(level);
  const light = 0.299 * red + 0.587 * green + 0.114 * blue > 145;
  return { "background-color": cssColour([red, green, blue]), color: light ? "#14171d" : "#ffffff" };
}

/** A key to the levels from `least` to 1, with its labels spread evenly beneath. */
function colourKey(labels, least = 0) {
  const stops = range(11).map((step) => cssColour(shade(least + ((1 - least) * step) / 10)));
  const bar = el("div", { style: { background: `linear-gradient(to right, ${stops.join(",")})` } });
  const captions = labels.map((label) => el("span", label));
  return el("div.colour-key", bar, el("p", captions));
}

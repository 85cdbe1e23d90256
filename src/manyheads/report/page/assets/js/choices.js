// What the reader of a report can choose, and how each choice is written in the address.

/** The choices that an address holds, as they are when the page opens. Null stands for the first on offer. */
const OPENING = {
  head: headsById.get(report.opening.head),
  view: "heads",
  text: report.opening.text,
  pinned: null, // a token's position
  hideSinks: false,
  colour: null,
  role: null,
  query: "",
  sort: null,
  order: null,
  port: "k",
  linkCount: 20,
  writing: null,
  context: report.cache.context,
  batch: 1,
  dtype: report.cache.dtype,
  design: report.cache.designs?.find((design) => design.current).name,
};

/** By the name in the address. A field may depend on those before it. */
const ADDRESS_FIELDS = {
  view: oneOf(() => VIEWS.map((view) => view.name)),
  text: countedFromOne(() => report.texts.length),
  token: {
    field: "pinned",
    ...countedFromOne(({ head, text }) => report.texts.length && tokensOf(head.layer, text).queries.length),
  },
  first: { field: "hideSinks", read: (text) => text === "hidden" || undefined, write: () => "hidden" },
  colour: oneOf(() => [...measures.keys()]),
  role: oneOf(() => Object.keys(report.roles)),
  search: { field: "query", read: (text) => text },
  sort: oneOf(() => [...sortableColumns.keys()]),
  order: oneOf(() => ["ascending", "descending"]),
  through: { field: "port", ...oneOf(() => Object.keys(PORT_TITLES)) },
  links: { field: "linkCount", ...countUpTo(() => MOST_LINKS) },
  writes: { field: "writing", ...oneOf(() => writingMeasures) },
  context: countUpTo(() => LARGEST_COUNT),
  batch: countUpTo(() => LARGEST_COUNT),
  dtype: oneOf(() => report.cache.dtypes ?? []),
  design: oneOf(() => report.cache.designs?.map((design) => design.name) ?? []),
};

/** A pin is a position, which means nothing among other tokens. */
function keepsTokens({ text = state.text, head = state.head }) {
  return text === state.text && head.layer.stack === state.head.layer.stack;
}

/** What the button for Back calls the place that these changes leave. A filter leaves none. */
function placeLeft({ view = state.view, head = state.head }) {
  if (view === state.view) return head === state.head ? null : state.head.id;
  return state.view === "heads" ? state.head.id : VIEWS.find(({ name }) => name === state.view).title;
}

const CHOICES = {
  opening: OPENING,
  subject: { field: "head", read: findHead, write: (head) => head.id },
  fields: ADDRESS_FIELDS,
  implied: (changes) => (keepsTokens(changes) ? {} : { pinned: null }),
  placeLeft,
};

// Numbers and tokens as the reader sees them.

const MISSING = "–";
const whole = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

function fixed(value, digits = 2) {
  if (value === null || value === undefined) return MISSING;
  const text = Math.abs(value).toFixed(digits);
  return value < 0 && Number(text) ? `−${text}` : text;
}

const signed = (value, digits) => `${value > 0 ? "+" : ""}${fixed(value, digits)}`;
const percent = (share, digits = 0) => (share === null ? MISSING : `${fixed(100 * share, digits)}%`);

/** About three digits, whatever the size. */
function brief(value) {
  const size = Math.abs(value);
  if (size && size < 0.01) return String(Number(value.toPrecision(2))).replace(/^-/, "−");
  return fixed(value, size >= 100 ? 0 : size >= 10 ? 1 : 2);
}

/** A BigInt of bytes, as `manyheads calc` prints it. */
function formatBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let size = Number(count);
  while (units.length > 1 && Math.round(size * 100) >= 102400) {
    size /= 1024;
    units.shift();
  }
  return `${size.toLocaleString("en-US", { maximumFractionDigits: 2, roundingMode: "halfEven" })} ${units[0]}`;
}

/** A token standing alone, where a leading space would only misalign it and a blank one would vanish. */
const tokenLabel = (token) => token.trim() || "␣".repeat(clamp(token.length, 1, 4));

// Formatting of numbers and times. A missing value is shown as a dash.

const MISSING = "–";
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatCount = (value) => (value == null ? MISSING : Math.round(value).toLocaleString("en"));
export const formatCompact = (value) => (value == null ? MISSING : COMPACT_FORMAT.format(value));
export const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const formatTime = (time) => new Date(time).toLocaleTimeString("en-GB");
export const formatDate = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

export function formatNumber(value) {
  if (!Number.isFinite(value)) return MISSING;
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return size >= 1000 ? formatCount(value) : String(Number(value.toPrecision(4)));
}

export function formatParameter(value) {
  if (value == null) return MISSING;
  if (typeof value === "number")
    return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

export function formatDuration(seconds) {
  if (seconds == null) return MISSING;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 90) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  return minutes < 48 * 60
    ? `${Math.floor(minutes / 60)} h ${minutes % 60} min`
    : `${formatCount(minutes / 1440)} days`;
}

export function formatBytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

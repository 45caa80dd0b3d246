// Numbers and times as text. Times are in epoch seconds, and are shown in the viewer's zone.

export const showCount = (count) => count.toLocaleString("en");

export const showCountOf = (count, noun) => `${showCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function showRate(rate) {
  return rate.toLocaleString("en", rate < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });
}

const SIZE_UNITS = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]];

// The name and the size of the unit that suits `bytes`.
export const sizeUnit = (bytes) => SIZE_UNITS.find(([, size]) => bytes >= size) ?? SIZE_UNITS.at(-1);

export function showSize(bytes) {
  const [unit, size] = sizeUnit(bytes);
  return bytes < size ? showCountOf(bytes, "byte") : `${(bytes / size).toFixed(1)} ${unit}`;
}

export function showDuration(seconds) {
  for (const [unit, scale] of [["days", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * scale) return `${Math.round(seconds / scale)} ${unit}`;
  }
  return `${Math.round(seconds)} s`;
}

export function showLatency(seconds) {
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(2))} ms` : `${seconds.toFixed(1)} s`;
}

// `time` may also be an ISO 8601 text.
const dateOf = (time) => new Date(typeof time === "number" ? time * 1000 : time);

export const zoneOffset = (time) => dateOf(time).getTimezoneOffset();

// 2027-01-04 17:05:09
export const showDateTime = (time, offset = zoneOffset(time)) =>
  new Date(dateOf(time) - offset * 60_000).toISOString().slice(0, 19).replace("T", " ");

// 17:05:09, with the date unless it is today's.
export const showTime = (time) => showDateTime(time).replace(showDateTime(Date.now() / 1000).slice(0, 11), "");

// Control and direction characters could disguise the text around them.
export const showText = (text) => text.replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}/gu, asEscape);

const asEscape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g;
const MAX_INDENT = 20;

// Indents JSON text without parsing it, which would round large numbers and drop repeated keys.
export function showJson(text) {
  let depth = 0;
  const newLine = (step) => `\n${"  ".repeat(Math.max(0, Math.min((depth += step), MAX_INDENT)))}`;
  const indent = (token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    if (token === ",") return token + newLine(0);
    return token === ":" ? ": " : token.trim();
  };
  return showText(text.replace(JSON_TOKEN, indent));
}

// Not counts[name], which finds something for a stream called "constructor".
export const countIn = (counts, name) => (Object.hasOwn(counts, name) ? counts[name] : 0);

export const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);

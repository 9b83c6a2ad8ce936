// Numbers, times and names, for people. Unknown is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
// Made once: making a format costs far more than using it.
const NUMBERS = [0, 1].map((most) => new Intl.NumberFormat("en", { maximumFractionDigits: most }));
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const digits = (value, most) => NUMBERS[most].format(value);

export const number = known((value) => digits(value, value < 100 ? 1 : 0));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const gib = known((mib) => number(mib / 1024));
export const size = known((mib) => (mib < 1024 ? `${digits(mib, 0)} MiB` : `${gib(mib)} GiB`));
export const bytes = known((count) => (count && count < 2 ** 20 ? `${digits(Math.ceil(count / 1024), 0)} KiB` : size(count / 2 ** 20)));
export const clock = known((time) => CLOCK.format(new Date(time)));
export const day = known((time) => DAY.format(new Date(time)));
/** The time of day, with the date unless that is today. */
export const moment = known((time) => (day(time) === day(Date.now()) ? clock(time) : `${day(time)}, ${clock(time)}`));
export const seconds = known((value) => {
  if (value < 1) return `${digits(1000 * value, 0)} ms`;
  return value < 120 ? `${number(value)} s` : `${digits(value / 60, 0)} min`;
});

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export function listed(names, most = 5) {
  const rest = names.length > most ? [`${names.length - most} more`] : [];
  return new Intl.ListFormat("en-GB").format([...names.slice(0, most), ...rest]);
}
export const cardName = (name) => name.replace(/^(NVIDIA |AMD )?(GeForce )?/, "");

const COLOURS = 8;
const colours = new Map();

/** A model keeps its colour while the page is open, and shares it only if there are many. */
export function colourOf(model) {
  if (!colours.has(model)) colours.set(model, `colour-${colours.size % COLOURS}`);
  return colours.get(model);
}

const TONES = {
  good: ["healthy", "ready"],
  warning: ["degraded", "unusable", "suspect"],
  critical: ["frozen", "lost", "failed"],
  notice: ["draining", "drained", "reconnecting", "pending", "downloading", "hashing", "converting", "loading", "checking"],
};

export const toneOf = (state) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "quiet";

/** Keys for items that have no id, which stay the same as later ones are appended. */
export function keyed(items, describe) {
  const seen = new Map();
  return items.map((item) => {
    const key = describe(item);
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return { ...item, key: `${key} ${seen.get(key)}` };
  });
}

// How each kind of value is written in a field (`show`), and read back from it (`read`).
// Text that a kind cannot read is sent as it is, and the proxy says what the field takes.

const orNull = (items) => (items.length ? items : null);
const pieces = (text, mark) => text.split(mark).map((each) => each.trim()).filter(Boolean);

export const text = { show: (value) => String(value ?? ""), read: (typed) => typed.trim() || null };

/** Kept to the letter. White space alone is the empty text, which is not the same as no text. */
export const prose = { ...text, rows: 3, read: (typed) => (typed.trim() ? typed : typed ? "" : null) };

export const tokens = { ...text, read: (typed) => (/^\s*(auto)?\s*$/i.test(typed) ? null : typed) };

export const number = {
  ...text,
  read(typed) {
    if (tokens.read(typed) === null) return null;
    const value = Number(/^\s*[1-9]\d{0,2}(,\d{3})+\s*$/.test(typed) ? typed.replaceAll(",", "") : typed);
    if (!Number.isFinite(value)) return typed;
    if (Math.abs(value) > Number.MAX_SAFE_INTEGER) throw new Error("This number has too many digits.");
    return value;
  },
};

/** A number that may be written as 200k or 1.5m. 0 is no limit. */
export const limit = {
  show: (value) => value?.toLocaleString("en") ?? "",
  read(typed) {
    const [, amount, unit] = typed.trim().toLowerCase().match(/^(\d+(?:\.\d{1,3})?) ?([km])$/) ?? [];
    return (unit ? Math.round(amount * { k: 1e3, m: 1e6 }[unit]) : number.read(typed)) || null;
  },
};

export const list = {
  isList: true,
  show: (value) => value?.join(", ") ?? "",
  read: (typed) => orNull(pieces(typed, ",")),
};

export const lines = { rows: 2, show: (value) => value?.join("\n") ?? "", read: (typed) => orNull(pieces(typed, "\n")) };

/** One command line, which the proxy splits. */
export const commandLine = { ...lines, read: text.read };

const ESCAPES = { "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const escaped = (item) => item.replace(/[\\\n\r\t]/g, (found) => ESCAPES[found]);
const unescaped = (line) =>
  line.replace(/\\[\\nrt]/g, (found) => Object.keys(ESCAPES).find((each) => ESCAPES[each] === found));

/** One text a line, with its spaces. \n is a line break inside one. */
export const sequences = {
  rows: 2,
  show: (value) => value?.map(escaped).join("\n") ?? "",
  read: (typed) => orNull(typed.split("\n").filter(Boolean).map(unescaped)),
};

export const json = {
  show: (value) => (value ? JSON.stringify(value) : ""),
  read(typed) {
    try {
      return typed.trim() ? JSON.parse(typed) : null;
    } catch {
      throw new Error('Write it as JSON, such as {"enable_thinking": false}.');
    }
  },
};

export const check = { type: "checkbox", show: Boolean, read: Boolean };

/** `choices` maps each value to its words. */
export const choice = (choices) => ({ ...text, choices });

/** In the browser's time zone. */
export const moment = {
  type: "datetime-local",
  show(value) {
    if (!value) return "";
    const time = new Date(value);
    return new Date(time - 60_000 * time.getTimezoneOffset()).toISOString().slice(0, 16);
  },
  read: (typed) => (typed ? new Date(typed).toISOString() : null),
};

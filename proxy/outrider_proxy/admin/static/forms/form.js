// The state of a form: what was typed, what of it is new, and which field the proxy refused.

import { ApiError } from "../lib/api.js";
import { useRequest } from "../lib/request.js";
import { useEffect, useRef, useState } from "../lib/view.js";

export const optionOf = ({ name, option }) => option ?? `--${name.replaceAll("_", "-")}`;

/** The proxy names a setting by its option. Outside commands and quotes, this gives its label. */
export function inPageWords(message, fields) {
  const label = (found) => fields.find((each) => optionOf(each) === found)?.label;
  return message.replace(/`[^`]*`|'[^']*'|^SOURCE|--default \w+|--[a-z-]+/g, (found) =>
    label(found) ? `“${label(found)}”` : found,
  );
}

/**
 * A field has a `name`, a `label`, a `kind`, and perhaps a `standard` value that holds while it is
 * left out. `stored(typed)` gives the values that the form starts from, by name.
 */
export function useForm(fields, stored) {
  const [typed, setTyped] = useState({});
  const { busy, error, run, clear } = useRequest();
  const element = useRef(null);
  const values = stored(typed);

  const blank = (field) => field.kind.show(field.standard);
  const before = (field) => field.kind.show(values[field.name] ?? field.standard);
  const shown = (field) => typed[field.name] ?? before(field);
  const differs = (field, other) => JSON.stringify(shown(field)) !== JSON.stringify(other);

  function read(field) {
    try {
      return field.kind.read(shown(field));
    } catch (cause) {
      throw new ApiError(cause.message, 400, { param: field.name });
    }
  }
  function bodyOf(some) {
    // A date that is half typed has an empty value, which would mean no limit.
    const halfTyped = [...element.current.elements].find((each) => each.validity.badInput);
    if (halfTyped) throw new ApiError("Give both a date and a time.", 400, { param: halfTyped.name });
    return Object.fromEntries(some.map((field) => [field.name, read(field)]));
  }

  const control = error?.param ? element.current?.elements.namedItem(error.param) : null;
  useEffect(() => {
    if (!error) return;
    control?.closest("details")?.setAttribute("open", "");
    control?.focus();
    element.current.querySelector("[role=alert]")?.scrollIntoView({ block: "nearest" });
  }, [error]);

  const changed = fields.filter((field) => differs(field, before(field)));
  const isSet = (field) => differs(field, blank(field));
  // An engine's flags may be spelt as the model's options are.
  const plain = (message) => (error.param === "engine_args" ? message : inPageWords(message, fields));
  return {
    element,
    typed,
    busy,
    run,
    before,
    shown,
    isSet,
    changed,
    /** Only what was edited, so that another operator's change to the rest stays. */
    changes: () => bodyOf(changed),
    settings: () => bodyOf(fields.filter(isSet)),
    errorOf: (field) => control && error.param === field.name && plain(error.reason),
    error: error && !control ? { message: plain(error.message) } : null,
    set(name, value) {
      setTyped((earlier) => ({ ...earlier, [name]: value }));
      if (!control || error.param === name) clear();
    },
  };
}

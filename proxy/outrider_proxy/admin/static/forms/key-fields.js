// The terms of an API key.

import { html, usePage, useState } from "../lib/view.js";
import * as kinds from "./kinds.js";

const FILTER_FROM = 9;
const DAY_MS = 86_400_000;

/** Tick boxes for the models. Names that the key has, and the fleet has not, stay among them. */
function ModelChoice({ shared, value, set }) {
  const { models } = usePage().status;
  const [filter, setFilter] = useState("");
  // Those that were ticked at first come first, and no row moves under the pointer.
  const [first] = useState(value);
  const names = [...new Set([...first, ...models.map((each) => each.name), ...value])];
  const matching = names.filter((name) => name.toLowerCase().includes(filter.trim().toLowerCase()));
  const toggle = (name) => set(value.includes(name) ? value.filter((each) => each !== name) : [...value, name].sort());
  function note(name) {
    if (models.some((each) => each.name === name)) return null;
    const model = models.find((each) => each.settings.aliases.includes(name));
    return model ? html`<small>alias of ${model.name}</small>` : html`<small class="toned warning">removed</small>`;
  }
  // One stop for Tab, and arrows within, since there may be hundreds.
  const [current, setCurrent] = useState(null);
  const stop = matching.includes(current) ? current : matching[0];
  function onKeyDown(event) {
    const row = event.target.closest("label");
    const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.control.focus();
  }
  return html`<fieldset ...${shared} class="model-choice" tabindex="-1" aria-labelledby="${shared.id}-label">
    ${names.length >= FILTER_FROM &&
    html`<input
      type="search"
      aria-label="Filter models"
      placeholder="Filter"
      value=${filter}
      onInput=${(event) => setFilter(event.target.value)}
      onKeyDown=${(event) => event.key === "Enter" && event.preventDefault()}
    />`}
    <div onKeyDown=${onKeyDown}>
      ${matching.map(
        (name) =>
          html`<label key=${name} class="check">
            <input
              type="checkbox"
              checked=${value.includes(name)}
              tabindex=${name === stop || names.length < FILTER_FROM ? 0 : -1}
              onFocus=${() => setCurrent(name)}
              onInput=${() => toggle(name)}
            />
            <span>${name} ${note(name)}</span>
          </label>`,
      )}
    </div>
    <p class="soft" role="status">
      ${value.length ? `Only the ${value.length} ticked.` : "None is ticked, so it may use all models, and those added later."}
    </p>
  </fieldset>`;
}

function Expiries({ set }) {
  const after = (days) => () => set(kinds.moment.show(Date.now() + days * DAY_MS));
  return html`<div class="buttons">
    ${[7, 30, 365].map((days) => html`<button type="button" onClick=${after(days)}>${days} days</button>`)}
    <button type="button" onClick=${({ target }) => ((target.form.elements.expires.value = ""), set(""))}>Never</button>
  </div>`;
}

const models = { Control: ModelChoice, show: (value) => value?.toSorted() ?? [], read: (names) => (names.length ? names : null) };

export const NAME = { name: "name", label: "Name of the key", kind: kinds.text, width: "half", autofocus: true, hint: "Who or what will use it" };

export const READ_ONLY = { name: "read_only", label: "Only /metrics", kind: kinds.check, width: "half beside", hint: "For Prometheus. It calls no model" };

export const TERMS = [
  { name: "models", option: "--model", label: "Models", kind: models, width: "wide" },
  { name: "tokens_per_day", label: "Tokens a day", kind: kinds.limit, placeholder: "no limit", hint: "In and out, as 200k. Days are in UTC. 0 is no limit" },
  { name: "requests_per_minute", label: "Requests a minute", kind: kinds.limit, placeholder: "no limit", hint: "In any 60 seconds. 0 is no limit" },
  { name: "max_concurrent", label: "Requests at once", kind: kinds.limit, placeholder: "no limit", hint: "On each proxy. 0 is no limit" },
  { name: "priority", label: "Priority", kind: kinds.number, standard: 0, hint: "-10 to 10. Each step is 10 s ahead in a queue" },
  { name: "expires", label: "Expires", kind: kinds.moment, width: "half", hint: "In your time zone", Extra: Expiries },
  { name: "manage", label: "May manage models", kind: kinds.check, width: "half beside", hint: "With Ollama's pull, create, copy and delete" },
];

// What the forms that add and change a model share: the fields, and the preview of their outcome.

import { Plan } from "../dialogs/plan.js";
import { Prose } from "../lib/controls.js";
import { bytes, count } from "../lib/format.js";
import { html, useEffect, usePage, useRef, useState } from "../lib/view.js";
import { Fields, Group } from "./fields.js";
import { inPageWords } from "./form.js";
import { FIELDS, GROUPS, NAME, takes } from "./model-fields.js";

const LONGEST_SHOWN = 60;
const HOSTS_NAMED = 3;

/** `more` has further properties of fields, by name. A new model has a field for its name. */
export function ModelSettings({ form, sort, isNew, more }) {
  const { hosts, models } = usePage().status;
  const servers = hosts.flatMap((host) => host.attached);
  const suggestions = {
    on: hosts.map((each) => each.name),
    fallback: models.filter((each) => !each.embeds).map((each) => each.name),
    attached: [...new Set(servers.flatMap((server) => server.models.map((each) => each.name)))],
  };
  // A field that has a value stays, though the source does not take it, so that it can be emptied.
  const shown = (fields) =>
    fields
      .filter((field) => takes(sort, field) || form.isSet(field) || form.changed.includes(field))
      .map((field) => ({ suggestions: suggestions[field.name], ...field, ...more[field.name] }));

  const [{ fields: [source, aliases, ...sizes] }, ...groups] = GROUPS;
  const main = isNew ? [source, NAME, aliases, ...sizes] : [...sizes, { ...source, width: "half" }, aliases];
  // A variant is little but its system prompt.
  const answers = sort === "variant" ? groups.shift().fields : [];
  return html`<${Fields} form=${form} fields=${shown([...main, ...answers])} />
    <div>
      ${groups.map((group) => html`<${Group} key=${group.id} ...${group} form=${form} fields=${shown(group.fields)} />`)}
    </div>`;
}

/** The proxy's preview of a form, for as long as nothing is typed after it was asked for. */
export function usePreview(form) {
  const [{ typed, found }, setAnswer] = useState({});
  const ask = (request) =>
    form.run(async () => {
      setAnswer({});
      setAnswer({ typed: form.typed, found: await request() });
    });
  return [typed === form.typed ? found : null, ask];
}

function words(field, value) {
  if (typeof value === "boolean") return value ? "on" : "off";
  const said = field.kind.choices?.[value] ?? (value.trim() || field.placeholder || "not set");
  return said.length > LONGEST_SHOWN ? `${said.slice(0, LONGEST_SHOWN)}…` : said;
}

export const Changes = ({ form }) =>
  html`<dl class="changes">
    ${form.changed.map(
      (field) =>
        html`<dt>${field.label}</dt>
          <dd><del>${words(field, form.before(field))}</del> → <ins>${words(field, form.shown(field))}</ins></dd>`,
    )}
  </dl>`;

function outcome({ plan, replaced, file_bytes: size }, sort, isNew, replicas) {
  if (sort === "variant") return "It runs on the engines of its base, and takes no memory of its own.";
  if (replaced) return `Saving replaces ${count(replaced, "running replica")}. Requests in flight finish.`;
  if (sort === "attached") return "The attached servers that have it serve it, and manage its memory.";
  if (!plan) return "No host is connected, so its source is checked when one joins.";
  if (isNew) return `Its files are ${bytes(size)}.`;
  const hosts = [...new Set(replicas.filter((each) => !["stopping", "failed"].includes(each.state)).map((each) => each.host))];
  if (!hosts.length) return "It is not loaded now. This is the plan for its next load.";
  const where = hosts.length > HOSTS_NAMED ? count(hosts.length, "host") : hosts.join(", ");
  return `It goes on running on ${where}, with no restart. The plan below is for its next load.`;
}

export function Preview({ found, sort, isNew, replicas = [], children }) {
  const element = useRef(null);
  useEffect(() => void (found && element.current.scrollIntoView({ block: "start" })), [found]);
  return html`<div ref=${element} class="preview" aria-live="polite">
    ${found &&
    html`<h3>${isNew ? "If you add it" : "If you save"}</h3>
      ${children}
      <p>${outcome(found, sort, isNew, replicas)}</p>
      ${found.warnings.map((each) => html`<p class="toned warning"><${Prose} text=${inPageWords(each, FIELDS)} /></p>`)}
      ${found.plan && html`<${Plan} plan=${found.plan} />`}`}
  </div>`;
}

/** The toast for a model that was stored. One with a warning stays until it is dismissed. */
export const stored = (text, { warnings }) => ({
  text: [text, ...warnings.map((each) => inPageWords(each, FIELDS))].join(" "),
  isError: warnings.length > 0,
});

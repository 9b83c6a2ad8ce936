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

function replacing({ plan, replaced, kept }) {
  const running = count(replaced, "running replica");
  if (!kept) {
    const next = plan && !plan.placement ? "Further requests find no place." : "The next request loads it with the new settings.";
    return `Saving unloads ${running}, once idle or replaced. ${next}`;
  }
  if (plan && !plan.placement) return `With these settings, nothing can start in place of its ${running}.`;
  return `Saving replaces ${running}. Requests in flight finish.`;
}

/** What saving does to the replicas that keep their settings. */
function resizing({ plan, kept, most }, replicas) {
  const running = replicas.filter((each) => !each.attached && !["stopping", "failed"].includes(each.state));
  const hosts = [...new Set(running.map((each) => each.host))];
  const where = hosts.length > HOSTS_NAMED ? count(hosts.length, "host") : hosts.join(", ");
  const goesOn = running.length ? `It goes on running on ${where}, with no restart.` : "It is not loaded now.";
  if (running.length > most) return `Saving unloads ${running.length - most} of its ${running.length} replicas. Requests in flight finish.`;
  if (kept > running.length && plan.placement) return `${goesOn} Saving starts ${count(kept - running.length, "replica")}, where there is room.`;
  const spare = kept < running.length ? ` ${count(running.length - kept, "replica")} will unload when idle.` : "";
  return `${goesOn}${spare} The plan below is for its next load.`;
}

function outcome(found, sort, isNew, replicas) {
  if (sort === "variant") return "It runs on the engines of its base, and takes no memory of its own.";
  if (found.replaced) return replacing(found);
  if (sort === "attached") return "The attached servers that have it serve it, and manage its memory.";
  if (!found.plan) return "No host is connected, so its source is checked when one joins.";
  return isNew ? `Its files are ${bytes(found.file_bytes)}.` : resizing(found, replicas);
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

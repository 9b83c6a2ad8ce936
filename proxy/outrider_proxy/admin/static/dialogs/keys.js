// Clients' API keys, with their terms and what they have used.

import { admin } from "../lib/api.js";
import { Action, Dialog, Failure } from "../lib/controls.js";
import { clock, count, day, joined, number } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, usePage, useState } from "../lib/view.js";
import { KeyForm } from "./key-form.js";

const EVERY_MS = 3000;
const FILTER_FROM = 9;
const MODELS_NAMED = 5;

export function Keys() {
  const { open } = usePage();
  const listed = usePolled(() => admin("GET", ["keys"]), EVERY_MS);
  const [filter, setFilter] = useState("");
  const keys = listed.value?.keys;
  const matching = keys?.filter((key) => key.name.toLowerCase().includes(filter.trim().toLowerCase()));
  return html`<${Dialog} title="API keys">
    <div class="buttons">
      <button class="primary" autofocus onClick=${() => open(KeyForm)}>New key</button>
      ${(filter || keys?.length >= FILTER_FROM) &&
      html`<input type="search" aria-label="Filter keys" placeholder="Filter" value=${filter} onInput=${(event) => setFilter(event.target.value)} />`}
    </div>
    <${Failure} error=${listed.error} />
    ${keys?.length === 0 &&
    html`<p class="soft">
      There are none. After the first is made, every client needs one, even if all are revoked. Only
      those at the proxy's <code>--keyless</code> addresses do not.
    </p>`}
    <ul class="rows">
      ${matching?.map((each) => html`<${Key} key=${each.name} entry=${each} refresh=${listed.refresh} />`)}
    </ul>
  <//>`;
}

function modelsOf({ models, resolved_models: found }) {
  if (!models) return "all models";
  if (models.length > MODELS_NAMED) return `only ${count(models.length, "model")}`;
  return `only ${models.map((name) => (found[name] ? name : `${name} (removed)`)).join(", ")}`;
}

const termsOf = (key) =>
  joined(
    key.read_only ? "only /metrics" : modelsOf(key),
    key.manage && "manages models",
    key.priority && `priority ${key.priority}`,
    key.max_concurrent && `${number(key.max_concurrent)} at once`,
    key.requests_per_minute && `${count(key.requests_per_minute, "request")} a minute`,
    key.expires && `${key.expired ? "expired" : "expires"} ${day(key.expires)} ${clock(key.expires)}`,
  );

const useOf = ({ usage, created, read_only: isReadOnly }) =>
  usage.requests
    ? joined(
        count(usage.requests, "request"),
        `${number(usage.prompt_tokens)} tokens in, ${number(usage.completion_tokens)} out`,
        usage.last_used && `last used ${day(usage.last_used)} ${clock(usage.last_used)}`,
      )
    : joined(`Made ${day(created)}`, !isReadOnly && "not used yet");

/** Why the key can call nothing now, if so. */
function obstacle(key) {
  if (key.expired) return "expired";
  if (key.models && !Object.values(key.resolved_models).some(Boolean)) return "its models are gone";
  return key.tokens_per_day && key.tokens_today >= key.tokens_per_day ? "used up for today" : null;
}

function Key({ entry: key, refresh }) {
  const { open } = usePage();
  const { name, tokens_per_day: quota, tokens_today: used } = key;
  const why = obstacle(key);
  return html`<li class="api-key" aria-label=${name}>
    <div>
      <p class="title"><b>${name}</b><code class="faint">${key.hint}…</code>${why && html`<span class="state warning">${why}</span>`}</p>
      <p class="soft">${termsOf(key)}</p>
      ${quota &&
      html`<p class="quota">
        <span class="fill" aria-hidden="true">
          <i class=${used >= quota ? "warning" : "notice"} style=${{ width: `${Math.min(100, (100 * used) / quota)}%` }}></i>
        </span>
        <small>${number(used)} of ${count(quota, "token")} today</small>
      </p>`}
      <small>${useOf(key)}</small>
    </div>
    <span class="buttons">
      ${!key.read_only &&
      html`<button aria-label="Usage of ${name}" onClick=${() => open("Usage", name)}>Usage</button>
        <button aria-label="Change ${name}" onClick=${() => open(KeyForm, key)}>Change</button>`}
      <${Action}
        run=${() => admin("DELETE", ["keys", name]).then(refresh)}
        done="Revoked ${name}."
        failed="${name} was not revoked."
        label="Revoke ${name}"
        confirm="Revoke ${name}?"
        warning="Its clients are refused from now on. This cannot be undone."
      >
        Revoke
      <//>
    </span>
  </li>`;
}

// The models that lie on the hosts or on their attached servers, each ready to be added.

import { admin } from "../lib/api.js";
import { Button, Dialog, Failure, Prose } from "../lib/controls.js";
import { bytes, count, joined } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { useRequest } from "../lib/request.js";
import { html, usePage, useState } from "../lib/view.js";

// Each host reads its directories for this.
const SURVEY_MS = 120_000;
const SHOWN = 100;
const HOSTS_NAMED = 3;

/** `name` is a host to start with. */
export function Available({ name = "" }) {
  const { status, refresh } = usePage();
  const { value, error } = usePolled(() => admin("GET", ["available"], { signal: AbortSignal.timeout(SURVEY_MS) }), 0);
  const [host, setHost] = useState(name);
  const [filter, setFilter] = useState("");
  const [outcomes, setOutcomes] = useState({});
  const request = useRequest();

  const isChosen = (each) => !host || each.host === host;
  const matching = (value?.models ?? []).filter(
    (each) => isChosen(each) && each.source.toLowerCase().includes(filter.trim().toLowerCase()),
  );
  const sources = [...Map.groupBy(matching, (each) => each.source).values()].sort(([a], [b]) =>
    a.source.localeCompare(b.source),
  );
  const ofOllama = sources.map(([first]) => first).filter((each) => each.store === "ollama");

  async function importAll(some) {
    for (const { source, host } of some) {
      const outcome = await admin("POST", ["import"], { body: { source, host } });
      setOutcomes((earlier) => ({ ...earlier, [source]: outcome }));
    }
    await refresh();
  }
  const importer = { busy: request.busy, run: (some) => request.run(() => importAll(some), "The import stopped.") };

  return html`<${Dialog} title="Models on the hosts">
    <div class="toolbar">
      <label>Filter<input type="search" value=${filter} onInput=${(event) => setFilter(event.target.value)} /></label>
      <label>
        Host
        <select name="host" value=${host} onInput=${(event) => setHost(event.target.value)}>
          <option value="">all</option>
          ${status.hosts.map((each) => html`<option value=${each.name}>${each.name}</option>`)}
        </select>
      </label>
    </div>
    <${Failure} error=${error ?? request.error} />
    ${!value && !error && html`<p class="faint">Asking the hosts…</p>`}
    ${ofOllama.length > 0 &&
    html`<div class="aside">
      <p class="soft">An import keeps a model's name, parameters and system prompt, and uses Ollama's files where they lie.</p>
      <${Button} busy=${importer.busy} onClick=${() => importer.run(ofOllama)}>Import ${ofOllama.length} from Ollama<//>
    </div>`}
    ${value && !sources.length &&
    html`<p class="soft">
      None was found. Hosts list the GGUF files in their <code>--models-dir</code>, Hugging Face cache
      and Ollama store, and the models of their attached servers.
    </p>`}
    <ul class="rows">
      ${sources.slice(0, SHOWN).map(
        (copies) =>
          html`<${Row} key=${copies[0].source} copies=${copies} importer=${importer} outcome=${outcomes[copies[0].source]} />`,
      )}
    </ul>
    ${sources.length > SHOWN && html`<p class="faint">And ${sources.length - SHOWN} more: the filter finds them.</p>`}
    ${value?.problems
      .filter(isChosen)
      .map((each) => html`<p class="toned warning">On ${each.host}: <${Prose} text=${each.message} /></p>`)}
  <//>`;
}

function Row({ copies, importer, outcome }) {
  const { status, open } = usePage();
  const found = copies.find((each) => !each.problem) ?? copies[0];
  const { source, store, size, problem } = found;
  const hosts = [...new Set(copies.map((each) => each.host))];
  const served = status.models.filter((each) => each.source === source).map((each) => each.name);
  const about = joined(
    size && bytes(size),
    `on ${hosts.length > HOSTS_NAMED ? count(hosts.length, "host") : hosts.join(", ")}`,
    served.length && `served as ${served.join(", ")}`,
  );
  return html`<li>
    <div>
      ${source}<small>${about}</small>
      ${problem && !outcome && html`<small class="toned warning"><${Prose} text=${problem} /></small>`}
      <div role="status">${outcome && html`<${Outcome} ...${outcome} />`}</div>
    </div>
    ${!problem &&
    html`<span class="buttons">
      ${store === "ollama" &&
      html`<${Button} aria-label="Import ${source}" busy=${importer.busy} onClick=${() => importer.run([found])}>Import<//>`}
      <button aria-label="Add ${source}" onClick=${() => open("AddModel", source)}>Add…</button>
    </span>`}
  </li>`;
}

function Outcome({ name, result, reason, base, not_carried: lost }) {
  const text = {
    imported: `Imported as ${name}${base ? `, a variant of ${base}` : ""}.`,
    present: `It is here already, as ${name}.`,
    skipped: `Skipped. ${reason}`,
  }[result];
  return html`<small class="toned ${result === "skipped" ? "warning" : "good"}"><${Prose} text=${text} /></small>
    ${lost.map((each) => html`<small>Not carried: ${each}</small>`)}`;
}

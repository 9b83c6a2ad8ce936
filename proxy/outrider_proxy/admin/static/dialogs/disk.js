// The model files on each host's disk, and pruning those that no model uses.

import { admin } from "../lib/api.js";
import { Action, Dialog, Failure, Prose } from "../lib/controls.js";
import { sum } from "../lib/fleet.js";
import { bytes, count, day, joined } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, useState } from "../lib/view.js";

// Each host walks its store for this.
const SURVEY_MS = 120_000;
const OPEN_UP_TO = 3;

const total = (files) => sum(files, (file) => file.size);
const amount = (files) => `${count(files.length, "file")} (${bytes(total(files))})`;
const unusedOn = (host) =>
  host.problem
    ? []
    : host.files.filter((file) => !file.models.length && !file.in_use && !["external", "pool_cache"].includes(file.kind));

/** `name` is a host to start with. */
export function Disk({ name = "" }) {
  const listed = usePolled(() => admin("GET", ["disk"], { signal: AbortSignal.timeout(SURVEY_MS) }), 0);
  const [chosen, choose] = useState(name);
  const [lastCopies, setLastCopies] = useState(false);
  const [pruned, setPruned] = useState([]);
  const all = listed.value?.hosts ?? [];
  const hosts = all.filter((each) => !chosen || each.name === chosen);
  const unused = hosts.flatMap(unusedOn);

  async function prune() {
    const done = await admin("POST", ["disk", "prune"], { body: { host: chosen || null, last_copies: lastCopies } });
    setPruned(done.hosts);
    await listed.refresh();
    return done.hosts.flatMap((each) => each.deleted);
  }
  const summary = unused.length ? `No model uses ${amount(unused)}.` : "No file is unused.";
  const warning = `${summary} ${
    lastCopies ? "Last copies go too, and may be lost for good." : "The last copy of a file that its source no longer has is kept."
  } Files that Outrider did not download are never deleted.`;

  return html`<${Dialog} title="Disk">
    <${Failure} error=${listed.error} />
    ${!listed.value && !listed.error && html`<p class="faint">Asking the hosts…</p>`}
    ${listed.value && !all.length && html`<p class="soft">No host has joined.</p>`}
    ${all.length > 0 &&
    html`<div class="toolbar">
        <label>
          Host
          <select name="host" value=${chosen} onInput=${(event) => choose(event.target.value)}>
            <option value="">all</option>
            ${all.map((each) => html`<option value=${each.name}>${each.name}</option>`)}
          </select>
        </label>
      </div>
      <div class="aside">
        <div>
          <p>${summary}</p>
          <label class="check">
            <input name="last_copies" type="checkbox" checked=${lastCopies} onInput=${(event) => setLastCopies(event.target.checked)} />
            Also delete last copies, whose source may be gone
          </label>
        </div>
        <${Action}
          run=${prune}
          done=${(deleted) => (deleted.length ? `Deleted ${amount(deleted)}.` : "Nothing was deleted.")}
          failed="The prune did not finish."
          confirm="Prune ${chosen || "all hosts"}?"
          warning=${warning}
        >
          Prune
        <//>
      </div>`}
    <div>
      ${hosts.map(
        (host) =>
          html`<${HostDisk}
            key=${host.name + chosen}
            host=${host}
            pruned=${pruned.find((each) => each.name === host.name)}
            startsOpen=${hosts.length <= OPEN_UP_TO}
          />`,
      )}
    </div>
  <//>`;
}

function HostDisk({ host, pruned, startsOpen }) {
  const [isOpen, setOpen] = useState(startsOpen);
  const unused = unusedOn(host);
  const kept = new Map(pruned?.files.filter((file) => file.kept).map((file) => [file.path, file.kept]));
  const room = Math.min(host.limit ?? Infinity, host.used + host.free) || 1;
  const width = (size) => ({ width: `${Math.min(100, (100 * size) / room)}%` });
  const about = joined(
    host.directory && `${bytes(host.used)}${host.limit === null ? "" : ` of ${bytes(host.limit)}`} stored`,
    unused.length && `${bytes(total(unused))} unused`,
    host.directory ? `${bytes(host.free)} free` : "no answer",
    kept.size && `${count(kept.size, "file")} kept`,
  );
  const problem = host.problem ?? pruned?.problem;
  return html`<details class="field-group disk" open=${isOpen} onToggle=${(event) => setOpen(event.target.open)}>
    <summary>
      <b>${host.name}</b><small class=${problem ? "toned warning" : ""}>${about}</small>
      ${host.directory &&
      html`<span class="fill" aria-hidden="true">
        <i class="notice" style=${width(host.used - total(unused))}></i><i class="warning" style=${width(total(unused))}></i>
      </span>`}
    </summary>
    ${isOpen &&
    html`${problem && html`<p class="toned warning"><${Prose} text=${problem} /></p>`}
      <small>
        ${joined(host.directory, host.pool_cache_used && `pool cache ${bytes(host.pool_cache_used)} of ${bytes(host.pool_cache_limit)}`)}
      </small>
      <ul class="rows">
        ${pruned?.deleted.map((file) => html`<li class="faint"><div><del>${file.name}</del><small>deleted</small></div><span class="number">${bytes(file.size)}</span></li>`)}
        ${host.files
          .toSorted((a, b) => b.size - a.size)
          .map((file) => html`<${File} key=${file.path} file=${file} isUnused=${unused.includes(file)} kept=${kept.get(file.path)} />`)}
      </ul>`}
  </details>`;
}

function File({ file, isUnused, kept }) {
  const about = joined(
    file.models.length ? `used by ${file.models.join(", ")}` : file.former_models.length && `was used by ${file.former_models.join(", ")}`,
    file.in_use && "in use",
    file.staged && "staged",
    { unfinished: "unfinished", external: "outside the store, never deleted" }[file.kind],
    file.last_used && `last used ${day(1000 * file.last_used)}`,
  );
  return html`<li>
    <div>
      ${file.kind === "external" ? file.path : file.name}
      ${isUnused && html`${" "}<span class="state warning">unused</span>`}
      <small>${about}</small>
      ${kept && html`<small class="toned warning">Kept. <${Prose} text=${kept} /></small>`}
    </div>
    <span class="number">${bytes(file.size)}</span>
  </li>`;
}

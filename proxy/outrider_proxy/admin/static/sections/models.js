// Every model: where it really runs, and how well it serves.

import { admin } from "../lib/api.js";
import { Action, ModelName, Prose, Section, State } from "../lib/controls.js";
import { sum } from "../lib/fleet.js";
import { bytes, cardName, count, joined, number, percent, seconds } from "../lib/format.js";
import { html, usePage, useRef, useState } from "../lib/view.js";
import { waitOf } from "./waits.js";

const MODELS_AT_FIRST = 8;
const REPLICAS_SHOWN = 3;

const matches = (model, text) =>
  [model.name, ...model.settings.aliases, ...model.replicas.flatMap((each) => [stateOf(each), ...each.parts.map((part) => part.host)])]
    .some((each) => each.toLowerCase().includes(text));

function urgency({ problem, queued, replicas }) {
  if (problem || queued) return 3;
  return replicas.some((each) => stateOf(each) !== "ready") ? 2 : Math.sign(replicas.length);
}

/** Of many models, those that wait, are unwell or run. A row that has been shown stays, so the list does not jump. */
function useFirstFew(models) {
  const names = useRef(new Set()).current;
  for (const each of models.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, MODELS_AT_FIRST)) names.add(each.name);
  return models.filter((each) => names.has(each.name));
}

export function Models() {
  const { models } = usePage().status;
  const [showsAll, setShowsAll] = useState(false);
  const [filter, setFilter] = useState("");
  const few = useFirstFew(models);
  const text = models.length > MODELS_AT_FIRST ? filter.trim().toLowerCase() : "";
  const shown = text ? models.filter((each) => matches(each, text)) : showsAll ? models : few;
  const search = html`<input
    type="search"
    aria-label="Filter models"
    placeholder="Filter by model, host or state"
    value=${filter}
    onInput=${(event) => setFilter(event.target.value)}
  />`;
  const note = text ? `${shown.length} of ${count(models.length, "model")}` : "Speeds are medians of recent requests";
  return html`<${Section} id="models" title="Models" note=${note} tools=${models.length > MODELS_AT_FIRST && search}>
    <div class="panel">
      <table class="models">
        <thead>
          <tr>
            <th>Model</th>
            <th>Runs on</th>
            <th class="number">Tokens/s</th>
            <th class="number">First token</th>
            <th class="number">Busy</th>
            <th class="number">Queue</th>
            <td></td>
          </tr>
        </thead>
        <tbody>
          ${shown.map((model) => html`<${Row} key=${model.name} model=${model} />`)}
        </tbody>
      </table>
      ${!shown.length && html`<p class="nothing">No model matches that.</p>`}
      ${!text &&
      models.length > few.length &&
      html`<button class="more" onClick=${() => setShowsAll(!showsAll)}>
        ${showsAll ? "Show fewer" : `Show all ${models.length}`}
      </button>`}
    </div>
  <//>`;
}

function Row({ model }) {
  const { status, open } = usePage();
  const wait = !model.base && waitOf(model, status);
  const { name, replicas, traffic } = model;
  const slots = sum(replicas, (each) => (each.state === "ready" ? each.slots : 0));
  const size = sum(model.files, (file) => file.size);
  return html`<tr>
    <th scope="row">
      <button class="link" onClick=${() => open("ModelDetails", name)}>
        <${ModelName} name=${name} />
      </button>
      <small>${joined(size && `${bytes(size)} of files`, model.context && `${number(model.context)} context`)}</small>
    </th>
    <td class="places">
      <${Places} replicas=${replicas} />
      ${wait && html`<p class="waits ${model.problem || model.queued ? "toned warning" : "faint"}"><${Prose} text=${wait} /></p>`}
      ${!wait &&
      !replicas.length &&
      html`<span class="faint">${model.base ? `On the engines of ${model.base}` : "Not loaded. The first request loads it."}</span>`}
    </td>
    <td class="number" data-label="Tokens/s">${number(traffic.tokens_per_second)}</td>
    <td class="number" data-label="First token">${seconds(traffic.first_token_seconds)}</td>
    <td class="number" data-label="Busy">
      ${slots ? `${sum(replicas, (each) => each.active)} / ${slots}` : "–"}
    </td>
    <td class="number ${model.queued ? "toned warning" : ""}" data-label="Queue">${model.queued}</td>
    <td class="action"><${LoadOrUnload} model=${model} /></td>
  </tr>`;
}

const stateOf = (replica) =>
  replica.state === "ready" && replica.health !== "healthy" ? replica.health : replica.state;

/** Many replicas take a line for each state. */
function Places({ replicas }) {
  const groups =
    replicas.length > REPLICAS_SHOWN
      ? [...Map.groupBy(replicas, stateOf).values()]
      : replicas.map((each) => [each]);
  return groups.map((group) =>
    group.length === 1
      ? html`<${Place} key=${group[0].id} replica=${group[0]} />`
      : html`<div class="place" key=${stateOf(group[0])}>
          <${State} state=${stateOf(group[0])} />
          <span>${count(group.length, "replica")}</span>
          <span class="soft">on ${count(new Set(group.map((each) => each.host)).size, "host")}</span>
        </div>`,
  );
}

/** Such as "2 × RTX 3090 + Tesla P40". */
const counted = (cards) =>
  [...Map.groupBy(cards, (name) => name)].map(([name, { length }]) => (length > 1 ? `${length} × ${name}` : name)).join(" + ");

/** A replica's state, its progress while it starts, and the host and cards of each part, unless `isBrief`. */
export function Place({ replica, isBrief }) {
  const { hosts } = usePage().status;
  const cpuTone = hosts.some((each) => each.devices.length) ? "toned warning" : "";
  const [main, ...remote] = replica.parts;
  const holdings = (part) => {
    const cards = replica.attached ? [replica.engine] : part.device_names.map(cardName);
    const ofPart = !part.cpu_layers ? "gpu" : cards.length ? "partial" : "cpu";
    const offload = remote.length ? ofPart : replica.offload;
    const onCpu = { gpu: "", cpu: replica.attached ? " on the CPU" : "CPU", partial: " + CPU" }[offload];
    const layers = remote.length ? `, ${count(part.layers, "layer")}` : "";
    return html`<span>${part.host}</span>
      <span class="soft">${counted(cards)}<b class=${cpuTone}>${onCpu}</b>${layers}</span>`;
  };
  const share = replica.total_bytes && replica.done_bytes / replica.total_bytes;
  return html`<div class="place">
    <${State} state=${stateOf(replica)} />
    ${isBrief && remote.length ? html`<span>Spans ${count(replica.parts.length, "host")}</span>` : holdings(main)}
    ${replica.total_bytes &&
    html`<span class="progress">
      <progress value=${share} aria-label=${replica.state}></progress>
      <small>${percent(share)} of ${bytes(replica.total_bytes)}</small>
    </span>`}
  </div>
  ${!isBrief &&
  remote.map(
    (part) => html`<div class="place" key=${part.host}><span class="state faint">with</span>${holdings(part)}</div>`,
  )}`;
}

export function LoadOrUnload({ model }) {
  if (model.base) return null;
  const isRunning = (replica) => !replica.attached && replica.state !== "stopping" && replica.state !== "failed";
  const isUp = model.settings.replicas > 0 || model.replicas.some(isRunning);
  const verb = isUp ? "Unload" : "Load";
  return html`<${Action}
    run=${() => admin("POST", ["models", model.name, verb.toLowerCase()])}
    done="${verb}ing ${model.name}."
    failed="${model.name} was not ${verb.toLowerCase()}ed."
    label="${verb} ${model.name}"
    confirm=${model.settings.replicas > 1 && `Unload all ${model.settings.replicas} replicas of ${model.name}?`}
    warning="Requests that are under way finish first. Load brings them all back."
  >
    ${verb}
  <//>`;
}

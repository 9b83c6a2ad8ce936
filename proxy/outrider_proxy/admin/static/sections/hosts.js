// The hosts: a card for each of a few, or a map of many with cards for those in trouble.

import { ModelName, Section, State } from "../lib/controls.js";
import { isAway, replicasOn, statesOf } from "../lib/fleet.js";
import { count, gib, joined, moment, percent } from "../lib/format.js";
import { html, usePage, useState } from "../lib/view.js";
import { Gpu, Speed } from "./gpu.js";
import { DrainOrUndrain } from "./host-actions.js";
import { HostMap } from "./host-map.js";
import { Server } from "./servers.js";

const MOST_CARDS = 12;
const CARDS_BESIDE_MAP = 4;

const isAmiss = (host) => host.state !== "reconnecting" && [host, ...host.devices].some((each) => each.state !== "healthy");

function matches(host, text) {
  const cards = host.devices.flatMap((each) => [each.name, each.state, ...each.tenants.map((t) => t.model)]);
  return [host.name, ...statesOf(host), ...cards].some((each) => each.toLowerCase().includes(text));
}

export function Hosts() {
  const { hosts } = usePage().status;
  const [filter, setFilter] = useState("");
  const isLarge = hosts.length > MOST_CARDS;
  const found = isLarge ? hosts.filter((host) => matches(host, filter.trim().toLowerCase())) : hosts;
  const needsMap = found.length > MOST_CARDS;
  const cards = needsMap ? found.filter(isAmiss).slice(0, CARDS_BESIDE_MAP) : found;
  const search = html`<input
    type="search"
    aria-label="Filter hosts"
    placeholder="Filter by host, GPU, model or state"
    onInput=${(event) => setFilter(event.target.value)}
  />`;
  const note = `${filter ? `${found.length} of ` : ""}${count(hosts.length, "host")}`;
  return html`<${Section} id="hosts" title="Hosts" note=${isLarge && note} tools=${isLarge && search}>
    ${needsMap && html`<${HostMap} hosts=${found} />`}
    ${!found.length && html`<p class="panel nothing">No host matches that.</p>`}
    <div class="cards">${cards.map((host) => html`<${Card} key=${host.name} host=${host} />`)}</div>
  <//>`;
}

function Card({ host }) {
  const { open } = usePage();
  return html`<article class="panel host" aria-label=${host.name}>
    <header>
      <h3><button class="link" onClick=${() => open("HostDetails", host.name)}>${host.name}</button></h3>
      <${HostState} host=${host} />
      <small>${summary(host)}</small>
      <${DrainOrUndrain} host=${host} />
    </header>
    <${Devices} host=${host} />
  </article>`;
}

export const HostState = ({ host }) =>
  html`<span class="states">${statesOf(host).map((each) => html`<${State} state=${each} />`)}</span>`;

export function summary(host) {
  if (host.state === "reconnecting") return "The proxy has just started, and waits for its report.";
  if (host.withdrawn) return `Its owner has it: ${host.withdrawn}`;
  if (!host.reported_at) return "It has not reported since the proxy started.";
  if (isAway(host) || host.state === "frozen") return `As last reported, at ${moment(host.reported_at)}`;
  return joined(
    host.cpu_percent != null && `CPU ${percent(host.cpu_percent / 100)}`,
    `${gib(host.ram_free_mib)} of ${gib(host.ram_total_mib)} GiB RAM free`,
    host.max_ram_mib != null && `gives at most ${gib(host.max_ram_mib)} GiB`,
    host.disk_free_mib != null && `${gib(host.disk_free_mib)} GiB disk free`,
    host.pool && "in the pool",
  );
}

/** Its GPUs and attached servers, and its CPU if that runs a model or is all that it has. */
export function Devices({ host }) {
  const { status, history } = usePage();
  const replicas = replicasOn(status, host);
  // A remote part shows the speed of its whole replica.
  const series = history.replicas.flatMap((each) => {
    if (each.host === host.name) return [each];
    const part = replicas.find(({ id }) => id === each.id);
    return part ? [{ ...each, devices: part.devices }] : [];
  });
  const isOn = (id) => (each) =>
    each.attached ? each.attached === id : id ? each.devices.includes(id) : !each.devices.length;
  const speed = (id) =>
    html`<${Speed} series=${series.filter(isOn(id))} replicas=${replicas.filter(isOn(id))} />`;
  const onCpu = replicas.filter(isOn(null));
  return html`<div class="devices ${isAway(host) ? "away" : ""}">
    ${host.devices.map(
      (each) => html`<${Gpu} key=${each.id} host=${host} gpu=${each}>${speed(each.id)}<//>`,
    )}
    ${host.attached.map(
      (each) =>
        html`<${Server} key=${each.url} server=${each} replicas=${replicas.filter(isOn(each.url))}>
          ${speed(each.url)}
        <//>`,
    )}
    ${(onCpu.length > 0 || (host.reported_at && !host.devices.length)) &&
    html`<div class="device">
      <header><h4>${host.cpu_name || "CPU"}</h4><small>${count(host.cpu_threads, "thread")}</small></header>
      <ul class="legend">
        ${onCpu.map((each) => html`<li key=${each.id}><${ModelName} name=${each.model} /></li>`)}
        ${!onCpu.length && html`<li class="faint">No GPU. Models can run on its CPU.</li>`}
      </ul>
      ${speed(null)}
    </div>`}
  </div>`;
}

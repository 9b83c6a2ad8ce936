// One host in full.

import { Dialog, Facts, Prose } from "../lib/controls.js";
import { count, gib, joined, moment, number, size } from "../lib/format.js";
import { html, usePage } from "../lib/view.js";
import { AcceptSpeed, DrainOrUndrain, Lift, RemoveHost } from "../sections/host-actions.js";
import { Devices, HostState, summary } from "../sections/hosts.js";
import { Events } from "../sections/timeline.js";
import { Logs } from "./logs.js";

const EVENTS_SHOWN = 20;

export function HostDetails({ name }) {
  const { status } = usePage();
  const host = status.hosts.find((each) => each.name === name);
  if (!host) return html`<${Dialog} title=${name} kind="drawer">It has been removed.<//>`;

  const quarantines = status.quarantines.filter((each) => each.host === name);
  const engines = host.builds.map((each) => (each.version ? `${each.id} (${each.version})` : each.id));
  const facts = {
    CPU: joined(host.cpu_name, count(host.cpu_threads, "thread")),
    RAM: `${gib(host.ram_free_mib)} of ${gib(host.ram_total_mib)} GiB free`,
    Disk: host.disk_free_mib != null && `${size(host.disk_free_mib)} free`,
    "Last report": moment(host.reported_at),
  };
  return html`<${Dialog} title=${html`${name} <${HostState} host=${host} />`} kind="drawer">
    <div class="buttons"><${DrainOrUndrain} host=${host} /><${RemoveHost} host=${host} /></div>
    ${(host.withdrawn || !host.reported_at) && html`<p class="soft">${summary(host)}</p>`}
    ${host.reported_at &&
    html`<${Facts} facts=${facts} />
      <${Facts} facts=${{ Software: joined(host.version && `outrider ${host.version}`, ...engines) }} />
      <div class="panel host"><${Devices} host=${host} /></div>`}
    ${quarantines.length > 0 && html`<h3>Quarantines</h3>`}
    ${quarantines.map((each) => html`<${Quarantine} key=${each.id} quarantine=${each} />`)}
    ${host.paths.length > 0 && html`<${Paths} paths=${host.paths} />`}
    <${Logs} name=${name} by="host" />
    <h3>Events</h3>
    <${Events} events=${status.events.filter((each) => each.host === name).slice(-EVENTS_SHOWN)} />
  <//>`;
}

function Quarantine({ quarantine }) {
  const { id, place, reason, since, until, banned, cause } = quarantine;
  const end = banned ? "it is lifted" : until ? moment(until) : "it passes a test under load";
  return html`<div class="replica">
    <b>${place}</b>
    <small>From ${moment(since)} until ${end}</small>
    <p><${Prose} text=${reason} /></p>
    <div class="buttons"><${Lift} quarantine=${quarantine} />${cause === "slow" && html`<${AcceptSpeed} id=${id} />`}</div>
  </div>`;
}

const Paths = ({ paths }) =>
  html`<h3>Network to other pool hosts</h3>
    <dl class="rejected">
      ${paths.map(
        ({ host, problem, round_trip_ms: ms, mbps, relayed }) =>
          html`<dt>${host}</dt>
            <dd>${problem || joined(`${number(ms)} ms`, `${number(mbps)} Mbit/s`, relayed && "through the proxy")}</dd>`,
      )}
    </dl>`;

// Whether all is well; if not, each problem, what Outrider did, and what is left to do.

import { Prose } from "../lib/controls.js";
import { isAway, isReconnecting, sum } from "../lib/fleet.js";
import { count, gib, joined, moment, number } from "../lib/format.js";
import { Icon } from "../lib/icons.js";
import { html, useEffect, usePage, useState } from "../lib/view.js";
import { AcceptSpeed, Lift } from "./host-actions.js";

const SHOWN_AT_FIRST = 4;

export function Verdict() {
  const { status, lost } = usePage();
  const [tone, headline] = judge(status, lost);
  useEffect(() => {
    const isBad = tone === "warning" || tone === "critical";
    document.title = `${headline} · Outrider`;
    document.querySelector("link[rel=icon]").href = `admin/static/icon${isBad ? "-trouble" : ""}.svg`;
  }, [tone, headline]);

  return html`<section id="verdict" aria-labelledby="verdict-title">
    <div class="summary">
      <span class="badge ${tone}"><${Icon} name=${tone} /></span>
      <div>
        <h1 id="verdict-title" aria-live="polite">${headline}</h1>
        <p class="soft">${status && census(status)}</p>
        ${status?.store.kind === "redis" && html`<${Proxies} status=${status} />`}
      </div>
      ${status?.hosts.length > 0 && html`<${Totals} status=${status} />`}
    </div>
    ${status?.problems.length > 0 && html`<${Problems} problems=${status.problems} />`}
  </section>`;
}

function judge(status, lost) {
  if (lost) return ["critical", "No word from the proxy"];
  if (!status) return ["quiet", "Connecting"];
  if (isReconnecting(status)) return ["quiet", "Waiting for hosts to reconnect"];
  const faults = status.problems.filter((each) => each.severity !== "notice");
  if (faults.length) return [faults[0].severity, count(faults.length, "problem")];
  if (status.hosts.every(isAway)) return ["quiet", "Waiting for a host"];
  return ["good", "All is well"];
}

function census({ hosts, models }) {
  if (!hosts.length) return "The proxy is up. Models run on the hosts that join it.";
  if (isReconnecting({ hosts })) return `${hosts.filter((host) => !isAway(host)).length} of ${count(hosts.length, "host")} so far`;
  const present = hosts.filter((host) => !isAway(host));
  const loaded = models.filter((model) => model.replicas.some((each) => each.state === "ready"));
  const cards = sum(present, (host) => host.devices.length);
  const of = (part, whole) => (part.length < whole.length ? `${part.length} of ` : "");
  return joined(
    of(present, hosts) + count(hosts.length, "host"),
    cards && count(cards, "GPU"),
    models.length && `${of(loaded, models)}${count(models.length, "model")} loaded`,
  );
}

/** The proxy that answers comes first. Without Redis it knows of no other. */
function Proxies({ status: { proxies, store } }) {
  const isMixed = new Set(proxies.map((each) => each.version)).size > 1;
  const notes = (proxy, index) =>
    [!index && "this one", proxy.leading && "schedules", proxy.stopping && "stopping", isMixed && proxy.version]
      .filter(Boolean)
      .join(", ");
  return html`<ul class="proxies" aria-label="Proxies">
    ${proxies.map(
      (each, index) =>
        html`<li key=${each.name} class="state ${each.stopping ? "quiet" : "good"}">
          Proxy ${each.name} <small>${notes(each, index)}</small>
        </li>`,
    )}
    <li class="state ${store.problem ? "warning" : "good"}">Redis${store.problem && " is away"}</li>
  </ul>`;
}

function Totals({ status }) {
  const cards = status.hosts.filter((host) => !isAway(host)).flatMap((host) => host.devices);
  const replicas = status.models.flatMap((model) => model.replicas);
  const slots = sum(replicas, (each) => (each.state === "ready" ? each.slots : 0));
  const totals = [
    cards.length && [
      "GPU memory free",
      gib(sum(cards, (each) => (each.fault ? 0 : each.free_mib))),
      `of ${gib(sum(cards, (each) => each.total_mib))} GiB`,
    ],
    ["Slots in use", number(sum(replicas, (each) => each.active)), `of ${number(slots)}`],
    ["Queued", number(sum(status.models, (model) => model.queued))],
  ];
  return html`<dl class="totals">
    ${totals
      .filter(Boolean)
      .map(([term, value, unit]) => html`<div><dt>${term}</dt><dd>${value} <small>${unit}</small></dd></div>`)}
  </dl>`;
}

function Problems({ problems }) {
  const [showsAll, setShowsAll] = useState(false);
  const shown = showsAll ? problems : problems.slice(0, SHOWN_AT_FIRST);
  return html`<div class="panel">
    <ul class="problems">
      ${shown.map((each, index) => html`<${Problem} key=${each.id} problem=${each} id="problem-${index}" />`)}
    </ul>
    ${problems.length > SHOWN_AT_FIRST &&
    html`<button class="more" onClick=${() => setShowsAll(!showsAll)}>
      ${showsAll ? "Show fewer" : `Show all ${problems.length}`}
    </button>`}
  </div>`;
}

function Problem({ problem, id }) {
  const { status, open } = usePage();
  const quarantine = status.quarantines.find((each) => each.id === problem.quarantine);
  const [, gist, evidence] = problem.what.match(/^(.*?(?:[.:](?= )|$)) ?(.*)$/s);
  const details = () =>
    problem.host ? open("HostDetails", problem.host) : open("ModelDetails", problem.model);
  return html`<li class=${problem.severity}>
    <span class="badge" role="img" aria-label=${problem.severity}>
      <${Icon} name=${problem.severity} />
    </span>
    <p class="what"><b id=${id}>${gist}</b> <${Prose} text=${evidence} /></p>
    <div class="done">
      ${problem.done && html`<h3>What Outrider did</h3><p><${Prose} text=${problem.done} /></p>`}
      ${quarantine?.until && html`<p>The quarantine ends at ${moment(quarantine.until)}.</p>`}
    </div>
    <div class="todo">
      ${problem.todo && html`<h3>Left for you</h3><p><${Prose} text=${problem.todo} /></p>`}
    </div>
    <div class="buttons" role="group" aria-labelledby=${id}>
      ${quarantine && html`<${Lift} quarantine=${quarantine} />`}
      ${problem.slow_quarantine && html`<${AcceptSpeed} id=${problem.slow_quarantine} />`}
      ${(problem.host || problem.model) && html`<button onClick=${details}>Details</button>`}
    </div>
  </li>`;
}

// What a model waits for, where its replicas are and why, and whether they will stay.

import { admin } from "../lib/api.js";
import { Failure, ModelName, Prose } from "../lib/controls.js";
import { cardName, count, joined, moment, number, size } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, useEffect, usePage, useRef } from "../lib/view.js";
import { Place } from "../sections/models.js";
import { waitOf } from "../sections/waits.js";
import { OtherHosts, Plan } from "./plan.js";

// Each answer costs the proxy a placement on every host.
const EVERY_MS = 5000;
const OUTLOOKS = {
  stays: ["Why it stays", ""],
  moves: ["A move is coming", "notice"],
  trial: ["On trial", "notice"],
  leaves: ["It is leaving", "notice"],
};

export function Placement({ model }) {
  const { status } = usePage();
  const served = status.models.find((each) => each.name === model.base) ?? model;
  const wait = waitOf(served, status);
  const canBePlanned = served.files.length > 0 && !served.replicas.length;
  return html`${wait && html`<p class="wait" role="status"><${Prose} text=${wait} /></p>`}
  ${served.replicas.length > 0 && html`<${Replicas} model=${served} isBase=${served !== model} />`}
  ${canBePlanned && html`<${IfLoaded} model=${served} />`}`;
}

/** Asks again at once when something that the answer depends on changes. */
function useExplanation(model, route) {
  const { hosts, quarantines } = usePage().status;
  const polled = usePolled(() => admin("GET", ["models", model.name, route]), EVERY_MS);
  const basis = JSON.stringify([
    model.settings,
    model.replicas.map((each) => [each.id, each.state, each.health]),
    hosts.map((each) => each.state),
    quarantines.length,
  ]);
  const first = useRef(true);
  useEffect(() => void (first.current ? (first.current = false) : polled.refresh()), [basis]);
  // The dialog itself says when the proxy is lost.
  return { ...polled, error: polled.error?.status ? polled.error : null };
}

function Replicas({ model, isBase }) {
  const { value, error } = useExplanation(model, "placement");
  const compared = model.replicas.find((each) => each.id === value?.compared_with);
  const others = value?.alternatives.map(({ tokens_per_second: speed, ...rest }) => ({
    ...rest,
    note: speed && `about ${number(speed)} tokens/s`,
  }));
  return html`<h3>${isBase ? `Where ${model.name} runs` : "Where it runs"}</h3>
    ${model.replicas.map(
      (each) => html`<${Replica} key=${each.id} replica=${each} told=${value?.replicas.find(({ id }) => id === each.id)} />`,
    )}
    <${Failure} error=${error} />
    ${compared &&
    others.length > 0 &&
    html`<h3>Other hosts now${model.replicas.length > 1 && html`<small>against the replica on ${compared.host}</small>`}</h3>
      <${OtherHosts} hosts=${others} />`}`;
}

function Replica({ replica, told }) {
  const isSpan = replica.parts.length > 1;
  const { outlook, awaited_by: rivals = [] } = told ?? {};
  const [title, tone] = OUTLOOKS[outlook?.kind] ?? [];
  const facts = [!isSpan && replica.where, replica.engine, count(replica.slots, "slot"), replica.pid && `pid ${replica.pid}`];
  return html`<div class="replica">
    <${Place} replica=${replica} isBrief />
    <small>${joined(...facts)}</small>
    ${isSpan && html`<${Parts} parts=${replica.parts} />`}
    ${replica.problem && html`<p class="toned warning"><${Prose} text=${replica.problem} /></p>`}
    <dl class="reasons">
      ${outlook &&
      html`<dt class=${tone && `toned ${tone}`}>${title}</dt>
        <dd>
          <${Prose} text=${outlook.text} />
          ${outlook.not_before && ` Not before ${moment(outlook.not_before)}, since it has only just loaded or moved.`}
        </dd>`}
      ${rivals.length > 0 &&
      html`<dt class="toned notice">Waiting for its memory</dt>
        <dd class="names">${rivals.map((name) => html`<${ModelName} name=${name} />`)}</dd>`}
      ${told?.reason &&
      html`<dt>Placed ${told.placed_at ? html`<time datetime=${told.placed_at}>${moment(told.placed_at)}</time>` : "earlier"}</dt>
        <dd><${Prose} text=${asSentence(told.reason)} /></dd>`}
    </dl>
  </div>`;
}

const asSentence = (reason) =>
  `${reason.replace(/(^|; )took /, "$1it took ").replace(/^it /, "It ")}.`;

/** A spanning replica's hosts, each as wide as its share of the layers. */
const Parts = ({ parts }) =>
  html`<div class="layers" aria-hidden="true">${parts.map((each) => html`<i style=${{ flexGrow: each.layers }}></i>`)}</div>
    <ol class="parts" aria-label="Its hosts">
      ${parts.map((part, index) => {
        const held = [
          ...part.device_names.map((name, card) => `${cardName(name)} (${size(part.device_mib[card])})`),
          ...(part.cpu_layers ? [`RAM (${size(part.ram_mib)})`] : []),
        ];
        const link = `${number(part.round_trip_ms)} ms and ${number(part.mbps)} Mbit/s from ${parts[0].host}`;
        return html`<li key=${part.host}>
          <b>${part.host}</b> holds ${count(part.layers, "layer")} on ${held.join(" + ")}
          <small>
            ${joined(index ? link : "takes the requests", part.relayed && "through the proxy", part.state !== "ready" && part.state)}
          </small>
        </li>`;
      })}
    </ol>`;

function IfLoaded({ model }) {
  const { value, error } = useExplanation(model, "plan");
  return html`<h3>If it were loaded now</h3>
    ${value && html`<${Plan} plan=${value} />`}
    <${Failure} error=${error} />`;
}

// Where the scheduler would put a model, and why not on the other hosts.

import { Facts, Prose } from "../lib/controls.js";
import { cardName, number, seconds, size } from "../lib/format.js";
import { html, useState } from "../lib/view.js";

const SHOWN_AT_FIRST = 5;

const place = ({ parts, cpu_expert_layers: experts }) =>
  parts
    .map(({ host, device_names: cards, cpu_layers: layers }) =>
      `${host}, ${[...cards.map(cardName), ...(layers || experts ? ["CPU"] : [])].join(" + ")}`)
    .join("; with ");

export function Plan({ plan }) {
  const { placement, faster, would_fit: ideas } = plan;
  const speed = (each) => each.placement?.tokens_per_second ?? 0;
  const rejected = plan.rejected.toSorted((a, b) => speed(b) - speed(a));
  const tone = !placement ? "critical" : placement.offload === "gpu" ? "good" : "warning";
  return html`<div class="plan">
    <div class="choice ${tone}">
      <h4>${placement ? place(placement) : "It fits nowhere"}</h4>
      ${placement && html`<${Figures} plan=${plan} /><p>It <${Prose} text=${plan.reason} />.</p>`}
      ${placement &&
      html`<small>Weights are the tensors that the engine loads. The size in the list of models is that of the download, with the tokenizer and any projector or adapter, before any conversion.</small>`}
      ${faster &&
      html`<p>If speed came first: ${place(faster)}, at ${number(faster.tokens_per_second)} tokens/s.</p>`}
      ${ideas.length > 0 &&
      html`<p>It would fit${placement && " wholly on GPUs"} with ${ideas.join(", or ")}.</p>`}
      ${plan.pool_hint && html`<p><${Prose} text=${plan.pool_hint} /></p>`}
    </div>
    <${OtherHosts} hosts=${rejected.map(({ host, reason }) => ({ host: `Not ${host}`, reason }))} />
  </div>`;
}

/** Hosts, each with a reason and perhaps a note. The first few are shown. */
export function OtherHosts({ hosts }) {
  const [showsAll, setShowsAll] = useState(false);
  return html`<div class="plan">
    <dl class="rejected">
      ${hosts.slice(0, showsAll ? undefined : SHOWN_AT_FIRST).map(
        ({ host, reason, note }) => html`<dt>${host}</dt><dd><${Prose} text=${reason} />${note && html` <small>(${note})</small>`}</dd>`,
      )}
    </dl>
    ${hosts.length > SHOWN_AT_FIRST &&
    html`<button type="button" onClick=${() => setShowsAll(!showsAll)}>
      ${showsAll ? "Show fewer" : `Show all ${hosts.length} hosts`}
    </button>`}
  </div>`;
}

function Figures({ plan: { placement, ...plan } }) {
  const about = placement.measured ? "" : "about ";
  return html`<${Facts}
    facts=${{
      Speed: `${about}${number(placement.tokens_per_second)} tokens/s`,
      [`First token, ${number(plan.prompt_tokens)} in`]: about + seconds(placement.first_token_seconds),
      "Weights + cache": `${size(placement.weights_mib)} + ${size(placement.kv_mib)}`,
      "Context × slots": `${number(plan.context)} × ${plan.slots}`,
    }}
  />`;
}

// One model in full: what it is, what can be done to it, where it runs and how well.

import { admin } from "../lib/api.js";
import { SpeedChart } from "../lib/chart.js";
import { Dialog, Facts, ModelName } from "../lib/controls.js";
import { bytes, joined, number, seconds } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, usePage } from "../lib/view.js";
import { Logs } from "./logs.js";
import { ModelActions } from "./model-actions.js";
import { Placement } from "./placement.js";

export function ModelDetails({ name }) {
  const { status, history } = usePage();
  const model = status.models.find((each) => each.name === name);
  const title = html`<${ModelName} name=${name} />`;
  if (!model) return html`<${Dialog} title=${title} kind="drawer">It has been removed.<//>`;

  const { traffic } = model;
  const series = history.replicas.filter((each) => each.model === name);
  return html`<${Dialog} title=${title} kind="drawer">
    <${ModelActions} model=${model} />
    <${About} model=${model} />
    <${Facts}
      facts=${{
        "Recent requests": joined(
          number(traffic.requests),
          traffic.errors && `${traffic.errors} failed`,
          traffic.resumed && `${traffic.resumed} resumed`,
        ),
        "Tokens/s, median": number(traffic.tokens_per_second),
        "First token, median": seconds(traffic.first_token_seconds),
        "First token, p95": seconds(traffic.first_token_p95_seconds),
      }}
    />
    ${series.length > 0 && html`<h3>Measured speed</h3><${SpeedChart} series=${series} />`}
    <${Placement} model=${model} />
    ${model.files.length > 0 && html`<${Files} key=${model.files.map((each) => each.sha256).join()} model=${model} />`}
    <${Logs} name=${model.base ?? name} by="model" />
  <//>`;
}

function About({ model }) {
  const { status, open } = usePage();
  const { aliases, fallback } = model.settings;
  const variants = status.models.filter((each) => each.base === model.name).map((each) => each.name);
  const links = (names) =>
    names.map((name) => html`<button class="link" onClick=${() => open("ModelDetails", name)}>${name}</button>`);
  const rows = {
    Source: !model.base && model.source,
    "Variant of": model.base && links([model.base]),
    Aliases: aliases.join(", "),
    Variants: variants.length > 0 && links(variants),
    "Falls back to": fallback && links([fallback]),
  };
  return html`<dl class="about">
    ${Object.entries(rows).map(([term, value]) => (value ? html`<dt>${term}</dt><dd>${value}</dd>` : null))}
  </dl>`;
}

function Files({ model }) {
  const { details, file_roles: roles } = usePolled(() => admin("GET", ["models", model.name]), 0).value ?? {};
  const held = model.held_by.length ? `On the disk of ${model.held_by.join(", ")}.` : "No connected host holds them yet.";
  return html`<h3>Files</h3>
    ${details &&
    html`<${Facts}
      facts=${{
        Architecture: joined(details.architecture, details.parameters),
        Quantisation: details.quantization,
        "Trained context": number(details.trained_context),
        Capabilities: details.capabilities.join(", "),
      }}
    />`}
    <ul class="rows">
      ${model.files.map(
        (file, index) =>
          html`<li>
            <div>${file.name}<small>${joined(roles?.[index], file.sha256 && `sha256 ${file.sha256.slice(0, 12)}`)}</small></div>
            <span class="number">${bytes(file.size)}</span>
          </li>`,
      )}
    </ul>
    <p class="soft">${held}</p>`;
}

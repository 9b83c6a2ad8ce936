// Stacked columns over time. The columns are radio buttons, so arrows walk them.

import { number } from "../lib/format.js";
import { html } from "../lib/view.js";

const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;

/** The least even, round number that is not under `value`, so that its half is whole too. */
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((each) => each * unit >= value && (each * unit) % 2 === 0);
}

/** A column has an `id`, a `title`, a `total`, and `parts`, each a `colour` and an `amount`. */
export function UsageChart({ columns, unit, chosen, choose }) {
  const top = roundedUp(Math.max(...columns.map((each) => each.total)));
  const marked = new Set([0, Math.floor((columns.length - 1) / 2), columns.length - 1]);
  return html`<figure class="usage-chart">
    <div class="axis" aria-hidden="true">${[top, top / 2, 0].map((each) => html`<span>${short(each)}</span>`)}</div>
    <div class="stacks" role="radiogroup" aria-label="Usage over time">
      ${columns.map(({ id, title, total, parts }) => {
        const said = `${title}: ${number(total)} ${unit}`;
        return html`<label key=${id} title=${said}>
          <input type="radio" name="day" aria-label=${said} checked=${id === chosen} onInput=${() => choose(id)} />
          ${parts.map(({ colour, amount }) => html`<i class=${colour} style=${{ height: `${(100 * amount) / top}%` }}></i>`)}
        </label>`;
      })}
    </div>
    <figcaption>${[...marked].map((index) => html`<span>${columns[index].start}</span>`)}</figcaption>
  </figure>`;
}

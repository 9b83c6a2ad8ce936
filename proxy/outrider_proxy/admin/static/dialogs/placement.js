// A model's replicas, and why they are where they are.

import { Prose } from "../lib/controls.js";
import { html } from "../lib/view.js";
import { Place } from "../sections/models.js";

export const Placement = ({ model }) =>
  html`${model.problem && html`<p class="toned warning"><${Prose} text=${model.problem} /></p>`}
  ${model.replicas.length > 0 && html`<h3>Replicas</h3>`}
  ${model.replicas.map(
    (each) =>
      html`<div class="replica" key=${each.id}>
        <${Place} replica=${each} />
        <p class="soft"><b>Why there: </b><${Prose} text=${each.reason} />.</p>
      </div>`,
  )}`;

// Replicas' command lines, exits and last output. The proxy keeps them when their host is gone.

import { admin } from "../lib/api.js";
import { Copyable, Failure, State } from "../lib/controls.js";
import { moment } from "../lib/format.js";
import { useHeld, usePolled } from "../lib/hooks.js";
import { html } from "../lib/view.js";

const EVERY_MS = 3000;

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** `by` is "host" or "model", since one of each may have the same name. */
export function Logs({ name, by }) {
  const { value, error } = usePolled(() => admin("GET", ["logs", name]), EVERY_MS);
  const [held, element] = useHeld(value);
  const replicas = held?.replicas.filter((each) => each[by] === name).reverse();
  return html`<h3>Engine output</h3>
    <div class="logs" ref=${element}>
      ${replicas?.map((each) => html`<${Log} key=${each.id} log=${each} />`)}
      ${replicas?.length === 0 && html`<p class="faint">No engine has been started.</p>`}
      <${Failure} error=${error?.status ? error : null} />
    </div>`;
}

const Log = ({ log }) =>
  html`<details>
    <summary>
      <${State} state=${log.state} />
      <span>${log.model} on ${log.host}</span>
      <small>${moment(log.started)}${log.ended && ` – ${moment(log.ended)}`}</small>
    </summary>
    ${log.exit && html`<p><b>Exit: </b>${log.exit}</p>`}
    ${log.command.length > 0 &&
    html`<${Copyable} text=${log.command.map(quoted).join(" ")} label="the command line" />`}
    <pre tabindex="0" role="group" aria-label="Output"><span>${log.output.join("\n") || "It has printed nothing."}</span></pre>
  </details>`;

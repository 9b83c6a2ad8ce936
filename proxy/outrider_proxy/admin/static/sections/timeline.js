// What happened and why, the latest first.

import { Prose, Section } from "../lib/controls.js";
import { keyed, moment } from "../lib/format.js";
import { useHeld } from "../lib/hooks.js";
import { html, usePage, useState } from "../lib/view.js";

const RECOVERIES = /_(ready|joined|recovered|back|ended)$/;
const MOVES = ["replica_moved", "replica_replaced"];
// A restart explains the gap that it leaves among the faults.
const isFaultOrMove = ({ kind, trouble }) => trouble || MOVES.includes(kind) || /^proxy_(started|stopped)$/.test(kind);

function toneOfEvent({ kind, trouble }) {
  if (trouble) return /frozen|failed|lost|ban/.test(kind) ? "critical" : "warning";
  if (MOVES.includes(kind)) return "notice";
  return RECOVERIES.test(kind) ? "good" : "quiet";
}

export function Timeline() {
  const [latest, element, isHeld] = useHeld(usePage().status.events);
  const [troubleOnly, setTroubleOnly] = useState(false);
  const events = latest.filter((each) => !troubleOnly || isFaultOrMove(each));
  const filter = html`<label class="check">
    <input type="checkbox" onChange=${(event) => setTroubleOnly(event.target.checked)} />
    Faults and moves
  </label>`;
  return html`<${Section} id="timeline" title="Timeline" note=${isHeld && "Paused"} tools=${filter}>
    <div class="panel" ref=${element} tabindex="0" role="group" aria-label="Events">
      <${Events} events=${events} />
    </div>
  <//>`;
}

export function Events({ events }) {
  if (!events.length) return html`<p class="nothing">Nothing so far.</p>`;
  return html`<ol class="events">
    ${keyed(events, (each) => each.time + each.message)
      .reverse()
      .map(
        (each) =>
          html`<li key=${each.key} class=${toneOfEvent(each)}>
            <b>${each.kind.replaceAll("_", " ")}</b>
            <time datetime=${each.time}>${moment(each.time)}</time>
            <p><${Prose} text=${each.message} /></p>
          </li>`,
      )}
  </ol>`;
}

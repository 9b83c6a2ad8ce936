// What an operator does to a host or a quarantine.

import { admin } from "../lib/api.js";
import { Action } from "../lib/controls.js";
import { isAway, replicasOn } from "../lib/fleet.js";
import { listed } from "../lib/format.js";
import { html, usePage } from "../lib/view.js";

export function DrainOrUndrain({ host: { name, drain, state } }) {
  const verb = drain ? "Undrain" : "Drain";
  async function cost() {
    const { only_host_of: models } = await admin("GET", ["hosts", name, "drain"]);
    return (
      models.length > 0 &&
      `No other host can serve ${listed(models)}. A model that is loaded on ${name} stays only while it is in use or ` +
        `kept loaded. Requests for one that is not loaded fail until you undrain ${name}.`
    );
  }
  const undone = state === "draining" ? `${name} takes models again.` : `${name} is no longer drained.`;
  return html`<${Action}
    run=${() => admin("POST", ["hosts", name, verb.toLowerCase()])}
    done=${drain ? undone : `Draining ${name}.`}
    failed=${drain ? `${name} is still drained.` : `${name} was not drained.`}
    confirm=${!drain && `Drain ${name}?`}
    warning=${cost}
    label="${verb} ${name}"
  >
    ${verb}
  <//>`;
}

export function RemoveHost({ host }) {
  const { status, close } = usePage();
  const { name } = host;
  const running = [...new Set(replicasOn(status, host).map((each) => each.model))];
  const pinned = status.models.filter((each) => each.settings.on.some((pin) => pin.split(":")[0] === name));
  const warning = [
    !isAway(host) && "It is connected, and will be cut off at once.",
    running.length && `It runs ${listed(running)}: drain it first to move that without a pause.`,
    pinned.length && `Pinned to it: ${listed(pinned.map((each) => each.name))}.`,
    "The proxy forgets it, and its name is free again. To come back, it must join with the token.",
  ];
  return html`<${Action}
    run=${() => admin("DELETE", ["hosts", name]).then(close)}
    done="Removed ${name}."
    failed="${name} was not removed."
    confirm="Remove ${name}?"
    warning=${warning.filter(Boolean).join(" ")}
  >
    Remove
  <//>`;
}

export function Lift({ quarantine: { id, banned } }) {
  const what = banned ? "ban" : "quarantine";
  return html`<${Action}
    run=${() => admin("DELETE", ["quarantines", id])}
    done="The ${what} is lifted."
    failed="The ${what} was not lifted."
  >
    Lift ${what}
  <//>`;
}

export const AcceptSpeed = ({ id }) =>
  html`<${Action}
    run=${() => admin("POST", ["quarantines", id, "accept"])}
    done="That speed now counts as its usual one."
    failed="The speed was not accepted."
  >
    Accept this speed
  <//>`;

// What can be done to a model, from its drawer.

import { stored } from "../forms/model-settings.js";
import { admin, ApiError } from "../lib/api.js";
import { Action, Button } from "../lib/controls.js";
import { html, usePage } from "../lib/view.js";
import { LoadOrUnload } from "../sections/models.js";
import { follow, PullProgress, usePull } from "./pull.js";

const NAMES_SHOWN = 10;

function listed(items) {
  const more = items.length > NAMES_SHOWN ? [`${items.length - NAMES_SHOWN} more`] : [];
  return new Intl.ListFormat("en-GB").format([...items.slice(0, NAMES_SHOWN).map((each) => each.name), ...more]);
}

/** Throws where the proxy would refuse, so that no question is asked in vain. */
async function removalWarning({ name, base, files }, models) {
  const variants = models.filter((each) => each.base === name);
  if (variants.length) throw new ApiError(`It is the base of ${listed(variants)}. Remove its variants first.`, 409);
  const users = models.filter((each) => each.settings.fallback === name);
  if (users.length) throw new ApiError(`It is the fallback of ${listed(users)}. Change that in Settings first.`, 409);
  const { keys } = await admin("GET", ["keys"]);
  const modelsOf = (key) => Object.values(key.resolved_models).filter(Boolean);
  const limited = keys.filter((key) => modelsOf(key).includes(name));
  const stranded = limited.filter((key) => modelsOf(key).every((each) => each === name));
  const others = limited.filter((key) => !stranded.includes(key));
  const the = (some) => `The ${some.length > 1 ? "keys" : "key"} ${listed(some)}`;
  return html`<p>Requests in flight finish.${files.length && !base ? " Its files stay on disk until they are pruned." : ""}</p>
    ${stranded.length > 0 &&
    html`<p class="toned warning">${the(stranded)} may use only this model, and will be able to call none.</p>`}
    ${others.length > 0 && html`<p>${the(others)} will lose this model, and keep the others.</p>`}`;
}

async function loadOnce(name) {
  for await (const status of follow(name, "start")) if (status.done) return;
  throw new ApiError("The link to the proxy broke.");
}

export function ModelActions({ model }) {
  const { status, open, close } = usePage();
  const { name, base, declared_in: declaredIn = [] } = model;
  const pull = usePull(name);
  const isFree = !declaredIn.length;
  const hasFiles = !base && !model.source.startsWith("attached:");
  const isIdle = !base && !model.settings.replicas && !model.suspended_replicas && !model.replicas.length;
  return html`<div class="buttons">
      ${!model.embeds && html`<button onClick=${() => open("Chat", name)}>Try it</button>`}
      ${isFree && html`<button onClick=${() => open("EditModel", name)}>Settings</button>`}
      <${LoadOrUnload} model=${model} />
      ${isIdle &&
      html`<${Action} run=${() => loadOnce(name)} done="Loaded ${name}." failed="${name} was not loaded.">
        Load until idle
      <//>`}
      ${hasFiles && html`<${Button} busy=${pull.step} onClick=${pull.start}>Download<//>`}
      ${hasFiles &&
      html`<${Action}
        run=${() => admin("POST", ["models", name, "update"])}
        done=${(found) => stored(`${name} is pinned to the files that its source has now.`, found).text}
        failed="${name} was not updated."
        confirm="Update ${name}?"
        warning="If its source has other files now, they are downloaded and its replicas are replaced."
      >
        Update
      <//>`}
      ${!base && html`<button onClick=${() => open("AddModel", `model:${name}`)}>Add variant</button>`}
      ${isFree &&
      html`<${Action}
        run=${() => admin("DELETE", ["models", name]).then(close)}
        done="Removed ${name}."
        failed="${name} was not removed."
        confirm="Remove ${name}?"
        warning=${() => removalWarning(model, status.models)}
      >
        Remove
      <//>`}
    </div>
    ${!isFree &&
    html`<div class="aside">
      <p class="soft">It belongs to ${declaredIn.join(" and ")}. Change it there, and send that proxy SIGHUP.</p>
      <${Action}
        run=${() => admin("POST", ["models", name, "release"])}
        done="No file owns ${name} now."
        failed="${name} was not released."
        confirm="Release ${name} from its file?"
        warning="This is for a file that is gone for good. One that still declares it will take it back."
      >
        Release
      <//>
    </div>`}
    <${PullProgress} pull=${pull} />`;
}

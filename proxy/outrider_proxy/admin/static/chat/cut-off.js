// What is said, and offered, when an answer is cut off or the conversation no longer fits.

import { Prose } from "../lib/controls.js";
import { count } from "../lib/format.js";
import { html, usePage } from "../lib/view.js";
import { clear } from "./conversation.js";
import { baseOf, modelNamed } from "./models.js";

/** `next` is the model that would answer now. Without it, nothing is offered. */
export function CutOff({ turn, next, again }) {
  const { status, open } = usePage();
  const model = modelNamed(status, turn.model);
  const { completion_tokens: written = 0, total_tokens: total = 0 } = turn.usage ?? {};
  const isAtLimit = written === model?.settings.defaults?.max_tokens;
  // Engines stop a few tokens short of the context. One that Outrider chose is known only once it loads.
  const context = turn.context ?? model?.context;
  const isFull = !isAtLimit && context && total >= 0.95 * context;

  if (isFull) {
    return html`<div class="remark warning">
      The answer was cut off: the conversation filled the context of ${count(context, "token")}.
      ${next && html`<${Remedies} name=${turn.model} context=${context} next=${next} again=${again} />`}
    </div>`;
  }
  const cause = isAtLimit ? `the most that the settings of ${turn.model} allow` : "by a limit on its length or its context";
  return html`<div class="remark warning">
    The answer was cut off at ${count(written, "token")}, ${cause}.
    ${next &&
    html`<div class="buttons">
      ${model && html`<button onClick=${() => open("EditModel", model.name)}>Change the settings</button>`}
      ${isAtLimit || [html`<button onClick=${clear}>Clear the chat</button>`, again]}
    </div>`}
  </div>`;
}

/** The context that a refused conversation did not fit, if it is known. */
export const contextIn = (error) => Number(error.message.match(/context length is (\d+)/)?.[1]) || error.context || undefined;

/** In place of the API's refusal, whose words are meant for programs. */
export function TooLong({ error }) {
  const context = contextIn(error);
  return html`<div class="remark warning" role="alert">
    Not sent: the conversation does not fit the context of ${error.model}${context && `, ${count(context, "token")}`}.
    <${Remedies} name=${error.model} context=${context} />
  </div>`;
}

function Remedies({ name, context, next, again }) {
  const { status, open } = usePage();
  if (again && next.context > context) return html`<div class="buttons">${again}</div>`;

  const model = baseOf(status, name);
  if (model?.context > context && model.replicas.some((each) => each.outdated)) {
    return html` Its new context of ${count(model.context, "token")} is not loaded yet.
      <${Prose} text=${model.problem ?? ""} />`;
  }
  const isAttached = model?.source.startsWith("attached:");
  const isLongest = model?.longest_context && context >= model.longest_context;
  return html`${isAttached ? " Its own server sets that." : isLongest && " It can take no more."}
    <div class="buttons">
      <button onClick=${clear}>Clear the chat</button>
      ${model &&
      !isAttached &&
      !isLongest &&
      html`<button onClick=${() => open("EditModel", model.name)}>Set a larger context</button>`}
    </div>`;
}

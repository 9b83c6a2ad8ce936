// The messages and answers of the conversation, and what is said about each answer.

import { Prose } from "../lib/controls.js";
import { count, joined, number, seconds } from "../lib/format.js";
import { html, usePage } from "../lib/view.js";
import { Place } from "../sections/models.js";
import { waitOf } from "../sections/waits.js";
import { answerAgain } from "./conversation.js";
import { CutOff } from "./cut-off.js";
import { Thumbnail } from "./images.js";
import { Markdown } from "./markdown.js";
import { baseOf } from "./models.js";

const UNFINISHED = { stopped: "Stopped.", broken: "The answer broke off here." };

export const Message = ({ turn: { content, images, hasLostImages } }) =>
  html`<div class="turn user">
    ${images.length > 0 && html`<div class="images">${images.map((each) => html`<${Thumbnail} ...${each} />`)}</div>`}
    ${hasLostImages && html`<small>Its images were too large to keep over a reload.</small>`}
    ${content && html`<p>${content}</p>`}
  </div>`;

/** The last answer has `next`, the model that would answer now, and offers what can be done. */
export function Answer({ turn, next }) {
  const { content, reasoning, ending, warning } = turn;
  const again = next && html`<button onClick=${() => answerAgain(next)}>Answer again</button>`;
  const hasText = Boolean(content.trim());
  return html`<div class="turn assistant">
    ${reasoning &&
    html`<details class="reasoning" open=${!hasText}>
      <summary>${hasText || ending ? "Reasoning" : "Reasoning…"}</summary>
      <${Markdown} text=${reasoning} />
    </details>`}
    ${hasText && html`<${Markdown} text=${content} />`}
    ${!ending && !hasText && !reasoning && html`<${Waiting} ...${turn} />`}
    ${ending === "stop" && !hasText && html`<div class="remark quiet">The model wrote no answer.${again}</div>`}
    ${ending in UNFINISHED && html`<div class="remark quiet">${UNFINISHED[ending]}${again}</div>`}
    ${ending === "length" && html`<${CutOff} turn=${turn} next=${next} again=${again} />`}
    ${warning && html`<div class="remark warning"><span><${Prose} text=${warning} /></span></div>`}
    <${Moved} ...${turn} />
    ${(hasText || reasoning || ending) && html`<small>${summary(turn)}</small>`}
  </div>`;
}

/** What the answer waits for, with the progress of each replica that is starting. */
function Waiting({ model: name, began }) {
  const { status } = usePage();
  const model = baseOf(status, name);
  const isServed = model?.replicas.some((each) => each.state === "ready");
  const replicas = model && !isServed ? model.replicas.filter((each) => each.state !== "stopping") : [];
  const waited = Math.floor((Date.now() - began) / 1000);
  const wait = (model && waitOf(model, status)) || `Waiting for ${name}.`;
  return html`<div class="waiting">
    <span class="soft"><${Prose} text=${wait} /> ${waited > 1 && html`<small>${seconds(waited)}</small>`}</span>
    ${replicas.map((each) => html`<${Place} key=${each.id} replica=${each} />`)}
    ${!replicas.some((each) => each.total_bytes) && html`<progress aria-label="Waiting for the answer" />`}
  </div>`;
}

function Moved({ host, resumedOn = [] }) {
  if (!resumedOn.length) return null;
  const text = resumedOn.every((each) => each === host)
    ? `An attempt failed, and the answer was resumed on ${host}.`
    : `The answer moved from ${[host, ...resumedOn].join(" to ")}, and went on where it had stopped.`;
  return html`<div class="remark notice">${text}</div>`;
}

function summary({ model, host, resumedOn, firstTokenSeconds, usage, seconds: lasted }) {
  const tokens = usage?.completion_tokens;
  return joined(
    model,
    resumedOn?.at(-1) ?? host,
    firstTokenSeconds && `first token in ${seconds(firstTokenSeconds)}`,
    tokens && count(tokens, "token"),
    // An answer that arrives in one piece says nothing about speed.
    tokens > 1 && lasted > 0.05 && `${number((tokens - 1) / lasted)} tokens/s`,
  );
}

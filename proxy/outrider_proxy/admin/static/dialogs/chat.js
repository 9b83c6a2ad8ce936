// The chat: the choice of a model, the conversation, and the box to write in.

import { Composer } from "../chat/composer.js";
import { attach, choose, clear, useConversation } from "../chat/conversation.js";
import { contextIn, TooLong } from "../chat/cut-off.js";
import { chatModels } from "../chat/models.js";
import { Answer, Message } from "../chat/turns.js";
import { Dialog, Failure } from "../lib/controls.js";
import { html, useLayoutEffect, usePage, useRef } from "../lib/view.js";

export function Chat({ name }) {
  const conversation = useConversation();
  const { model: chosen, turns, error, running } = conversation;
  const models = chatModels(usePage().status);
  const model = useChoice(models, chosen, name);
  const [transcript, box] = [useRef(null), useRef(null)];

  useLayoutEffect(() => void (running && transcript.current.scrollTo(0, 0)), [running]);
  // Stop and the other buttons that go when pressed leave the focus to the box.
  useLayoutEffect(() => {
    if (document.activeElement === document.body) box.current.focus();
  });

  function drop(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop" && model) attach([...event.dataTransfer.files], model);
  }

  const isOverflow = error?.code === "context_length_exceeded";
  const isTooLong = isOverflow && !(model?.context > Math.max(error.context, contextIn(error)));
  const isRemoved = chosen && chosen !== model?.name;
  const remark = [
    isRemoved && `${chosen} has been removed.`,
    model ? isRemoved && `${model.name} answers from here on.` : "Add a model that generates text to chat with it.",
    model && !model.sees && turns.some((each) => each.images?.length) && `${model.name} cannot see, so it is sent only the text.`,
  ].filter(Boolean);

  return html`<${Dialog} title="Chat" kind="drawer chat">
    <div class="inline">
      <select aria-label="Model" value=${model?.name ?? ""} onChange=${(event) => choose(event.target.value)}>
        ${models.map((each) => html`<option key=${each.name} value=${each.name}>${each.name}</option>`)}
        ${!model && html`<option value="">No model</option>`}
      </select>
      <button onClick=${clear}>Clear</button>
    </div>
    <div class="conversation" onDragOver=${drop} onDrop=${drop}>
      <div ref=${transcript} class="transcript" role="log" aria-label="Conversation" aria-busy=${Boolean(running)} tabindex="0">
        <div>
          ${turns.map((turn) =>
            turn.role === "user"
              ? html`<${Message} turn=${turn} />`
              : html`<${Answer} turn=${turn} next=${turn === turns.at(-1) && !isTooLong && model} />`,
          )}
        </div>
      </div>
      ${remark.length > 0 && html`<div class="remark notice" role="status">${remark.join(" ")}</div>`}
      ${isTooLong && html`<${TooLong} error=${error} />`}
      ${!isOverflow && html`<${Failure} error=${error} />`}
      <${Composer} ...${conversation} model=${model} box=${box} />
    </div>
  <//>`;
}

/** The model that answers next. If the chosen one is gone, a loaded one stands in, and stays. */
function useChoice(models, chosen, openedFor) {
  const standIn = useRef(null);
  const find = (name) => models.find((each) => each.name === name);
  const model = find(chosen) ?? find(standIn.current) ?? models.find((each) => each.replicas.length) ?? models[0];
  standIn.current = model?.name;
  useLayoutEffect(() => {
    if (openedFor || !chosen) choose(openedFor ?? model?.name);
  }, []);
  return model;
}

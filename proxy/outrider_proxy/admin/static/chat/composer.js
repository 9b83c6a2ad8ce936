// The box in which a message is written, with its images and buttons.

import { Button } from "../lib/controls.js";
import { Icon } from "../lib/icons.js";
import { html, useRef } from "../lib/view.js";
import { attach, detach, sendDraft, stop, write } from "./conversation.js";
import { Thumbnail } from "./images.js";

// A file picker's `cancel` bubbles, and the dialog would take it for Escape.
const keepDialog = (event) => event.stopPropagation();

/** Stop is a button of its own, so that a second press of Send can never be taken for it. */
export function Composer({ model, draft, running, reading, box }) {
  const picker = useRef(null);

  function submit(event) {
    event.preventDefault();
    if (model) sendDraft(model);
  }
  function sendOnEnter(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
  }
  function paste(event) {
    // A spreadsheet copies its cells both as text and as a picture.
    const { files, types } = event.clipboardData;
    if (!model || !files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files], model);
  }
  function pick({ target }) {
    attach([...target.files], model);
    target.value = "";
  }

  return html`<form class="composer" onSubmit=${submit}>
    ${draft.images.length > 0 &&
    html`<ul class="images">
      ${draft.images.map(
        (image) =>
          html`<li>
            <${Thumbnail} ...${image} />
            <button type="button" aria-label="Remove ${image.name}" onClick=${() => detach(image)}>
              <${Icon} name="close" />
            </button>
          </li>`,
      )}
    </ul>`}
    <textarea
      ref=${box}
      aria-label="Message"
      placeholder="Message"
      rows="2"
      autofocus
      value=${draft.content}
      onInput=${(event) => write(event.target.value)}
      onKeyDown=${sendOnEnter}
      onPaste=${paste}
    />
    <div class="buttons">
      ${model?.sees &&
      html`<input ref=${picker} type="file" accept="image/*" multiple hidden onChange=${pick} onCancel=${keepDialog} />
        <${Button} type="button" class="attach" busy=${reading} onClick=${() => picker.current.click()}>Add image<//>`}
      ${running && html`<button type="button" onClick=${stop}>Stop</button>`}
      <${Button} class="primary" busy=${running || reading || !model}>Send<//>
    </div>
  </form>`;
}

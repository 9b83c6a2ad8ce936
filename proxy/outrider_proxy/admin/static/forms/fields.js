// The parts of a form: its dialog, its groups and its fields.

import { Dialog, Failure, Prose } from "../lib/controls.js";
import { html, Page, useLayoutEffect, usePage } from "../lib/view.js";

/** Asks before a stray click or Escape throws edits away. `leave` is where closing leads. */
export function FormDialog({ title, form, leave, submit, doing, buttons, children }) {
  const page = usePage();
  useLayoutEffect(() => form.element.current.querySelector("[autofocus]")?.focus(), []);

  async function close(event) {
    // The browser lets a page hold back only the first of several Escapes.
    if (event?.type === "cancel" && !event.cancelable) return page.close();
    event?.preventDefault();
    if (form.busy) return page.close();
    const question = { title: "Discard what you entered?", text: "It has not been saved.", verb: "Discard" };
    if (!form.changed.length || (await page.ask(question))) (leave ?? page.close)();
  }
  function onSubmit(event) {
    event.preventDefault();
    submit(event.submitter?.value);
  }
  return html`<${Page.Provider} value=${{ ...page, close }}>
    <${Dialog} title=${title} kind="with-form">
      <form ref=${form.element} class="form" autocomplete="off" spellcheck=${false} novalidate onSubmit=${onSubmit}>
        ${children}
        <${Failure} error=${form.error} />
        <footer class="buttons">
          <span class="faint" role="status">${form.busy && doing}</span>
          <button type="button" class="plain" onClick=${close}>Cancel</button>
          ${buttons}
        </footer>
      </form>
    <//>
  <//>`;
}

export const Fields = ({ form, fields }) =>
  html`<div class="field-grid">
    ${fields.map((field) => html`<${Field} key=${field.name} form=${form} field=${field} />`)}
  </div>`;

/** Fields that are folded away, under a line that names those which are set. */
export function Group({ title, note, form, fields }) {
  if (!fields.length) return null;
  const set = fields.filter(form.isSet).map((each) => each.label);
  return html`<details class="field-group">
    <summary><b>${title}</b><small>${set.join(", ")}</small></summary>
    ${note && html`<p class="soft">${note}</p>`}
    <${Fields} form=${form} fields=${fields} />
  </details>`;
}

function Field({ form, field }) {
  const { name, label, kind, hint, width = "", Extra } = field;
  const [id, error] = [`field-${name}`, form.errorOf(field)];
  const shared = {
    id,
    name,
    autofocus: field.autofocus,
    "aria-invalid": Boolean(error),
    "aria-describedby": `${id}-note`,
  };
  const parts = { shared, field, value: form.shown(field), set: (value) => form.set(name, value) };
  const control = html`<${kind.Control ?? Control} ...${parts} />`;
  return html`<div class="field ${width}">
    ${kind.type === "checkbox"
      ? html`<label class="check">${control}${label}</label>`
      : html`<label id="${id}-label" for=${id}>${label}</label>${control}`}
    <div id="${id}-note">
      ${error
        ? html`<p class="refusal" role="alert"><${Prose} text=${error} /></p>`
        : hint && html`<small><${Prose} text=${hint} /></small>`}
    </div>
    ${Extra && html`<${Extra} ...${parts} />`}
  </div>`;
}

function Control({ shared, field: { kind, placeholder, suggestions = [], isCode }, value, set }) {
  if (kind.type === "checkbox") {
    return html`<input ...${shared} type="checkbox" checked=${value} onInput=${(event) => set(event.target.checked)} />`;
  }
  const common = { ...shared, value, class: isCode && "code", onInput: (event) => set(event.target.value) };
  if (kind.choices) {
    return html`<select ...${common}>
      ${Object.entries(kind.choices).map(([each, words]) => html`<option value=${each}>${words}</option>`)}
    </select>`;
  }
  if (kind.rows) return html`<textarea ...${common} rows=${kind.rows} placeholder=${placeholder} />`;
  // In a list, a suggestion completes the last item.
  const start = kind.isList ? value.match(/^(.*,\s*)?/)[0] : "";
  const list = suggestions.length ? `${shared.id}-list` : undefined;
  return html`<input ...${common} type=${kind.type} placeholder=${placeholder} list=${list} autocapitalize="off" />
    ${list && html`<datalist id=${list}>${suggestions.map((each) => html`<option value=${start + each} />`)}</datalist>`}`;
}

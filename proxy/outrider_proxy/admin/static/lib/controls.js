// The small parts that every section uses.

import { colourOf, toneOf } from "./format.js";
import { Icon } from "./icons.js";
import { useRequest } from "./request.js";
import { html, useEffect, useLayoutEffect, usePage, useRef, useState } from "./view.js";

export const State = ({ state, children }) =>
  html`<span class="state ${toneOf(state)}">${children ?? state}</span>`;

export const ModelName = ({ name }) => html`<span class="swatch ${colourOf(name)}">${name}</span>`;

/** A sentence from the proxy, in which backticks mark commands. */
export const Prose = ({ text }) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const Failure = ({ error }) =>
  error && html`<p class="failure" role="alert"><${Prose} text=${error.message} /></p>`;

export const Section = ({ id, title, note, tools, children }) =>
  html`<section id=${id} aria-labelledby="${id}-title">
    <header>
      <h2 id="${id}-title">${title}</h2>
      <span class="faint">${note}</span>
      ${tools}
    </header>
    ${children}
  </section>`;

/** Not `disabled` while it is busy, which would drop the keyboard's focus. */
export const Button = ({ busy, onClick, children, ...rest }) =>
  html`<button
    ...${rest}
    aria-disabled=${Boolean(busy)}
    onClick=${(event) => (busy ? event.preventDefault() : onClick?.(event))}
  >
    ${children}
  </button>`;

/**
 * A button that calls the API, and says `done` or `failed`. With `confirm`, it first asks that
 * question, over `warning`. That may be a function, which can ask the proxy, and gives false
 * if there is nothing to ask.
 */
export function Action({ run, done, failed, confirm, warning, label, kind, children }) {
  const { ask, refresh, setToast } = usePage();
  const request = useRequest();
  const shown = useRef(null);
  // The error no longer holds once the button offers something else.
  useEffect(() => void setToast((toast) => (toast === shown.current ? null : toast)), [failed]);

  async function attempt(work) {
    const { error, value } = await request.run(work, failed ?? "That was not done.");
    if (error) setToast((shown.current = { text: error.message, isError: true, error }));
    return value;
  }
  // The question stands between two runs, so that the press which answers it is guarded by itself.
  async function isMeant() {
    const found = await attempt(async () => ({ text: typeof warning === "function" ? await warning() : warning }));
    return found && (found.text === false || ask({ title: confirm, text: found.text, verb: children }));
  }
  async function press() {
    if (confirm && !(await isMeant())) return;
    await attempt(async () => {
      const value = await run();
      setToast({ text: typeof done === "function" ? done(value) : done });
      await refresh();
    });
  }
  return html`<${Button} type="button" class=${kind} busy=${request.busy} aria-label=${label} onClick=${press}>
    ${children}
  <//>`;
}

/** What `ask` shows. Cancel has the focus, so that no stray key confirms. */
export function Question({ title, text, verb, answer }) {
  const element = useModal();
  return html`<dialog
    ref=${element}
    class="question"
    role="alertdialog"
    aria-labelledby="question-title"
    aria-describedby="question-text"
    onCancel=${() => answer(false)}
  >
    <h2 id="question-title">${title}</h2>
    <div id="question-text" class="soft">${typeof text === "string" ? html`<p><${Prose} text=${text} /></p>` : text}</div>
    <div class="buttons">
      <button autofocus onClick=${() => answer(false)}>Cancel</button>
      <button class="danger" onClick=${() => answer(true)}>${verb}</button>
    </div>
  </dialog>`;
}

export function Toast() {
  const { toast, setToast } = usePage();
  return html`<div class="toasts" role="status">
    ${toast &&
    html`<div class="toast ${toast.isError ? "critical" : "good"}">
      <span><${Prose} text=${toast.text} /></span>
      <button class="plain" aria-label="Dismiss" onClick=${() => setToast(null)}>
        <${Icon} name="close" />
      </button>
    </div>`}
  </div>`;
}

export function Copyable({ text, label }) {
  const code = useRef(null);
  const [isCopied, setCopied] = useState(false);
  async function copy() {
    getSelection().selectAllChildren(code.current);
    // The clipboard API exists only on HTTPS and localhost, and a LAN address is neither.
    const written = navigator.clipboard?.writeText(text).then(() => true, () => false);
    setCopied((await written) || document.execCommand("copy"));
  }
  return html`<div class="copyable">
    <code ref=${code}>${text}</code>
    <button type="button" aria-label="Copy ${label}" onClick=${copy} onBlur=${() => setCopied(false)}>
      ${isCopied ? "Copied" : "Copy"}
    </button>
  </div>`;
}

/** The browser's own modal: it keeps the focus inside, closes on Escape, and gives the focus back. */
function useModal() {
  const element = useRef(null);
  useLayoutEffect(() => {
    const dialog = element.current;
    dialog.showModal();
    return () => dialog.close();
  }, []);
  return element;
}

export function Dialog({ title, kind = "", children }) {
  const { close, lost } = usePage();
  const element = useModal();
  return html`<dialog
    ref=${element}
    class=${kind}
    aria-labelledby="dialog-title"
    onCancel=${close}
    onMouseDown=${(event) => event.target === element.current && close()}
  >
    <header>
      <h2 id="dialog-title">${title}</h2>
      <button class="plain" aria-label="Close" onClick=${close}><${Icon} name="close" /></button>
    </header>
    <div class="body"><${Failure} error=${lost} />${children}</div>
    <${Toast} />
  </dialog>`;
}

/** Pairs of a term and its value. Those with no value are left out. */
export const Facts = ({ facts }) =>
  html`<dl class="facts">
    ${Object.entries(facts).map(
      ([term, value]) => value && html`<div key=${term}><dt>${term}</dt><dd>${value}</dd></div>`,
    )}
  </dl>`;

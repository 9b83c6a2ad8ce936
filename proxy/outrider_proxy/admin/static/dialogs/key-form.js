// Making an API key, and changing its terms.

import { Fields, FormDialog } from "../forms/fields.js";
import { useForm } from "../forms/form.js";
import { NAME, READ_ONLY, TERMS } from "../forms/key-fields.js";
import { admin, ApiError } from "../lib/api.js";
import { Button, Copyable, Dialog } from "../lib/controls.js";
import { html, Page, usePage } from "../lib/view.js";

const BOTH = "A key that manages models could replace those that it may not use. Untick this, or all of its models.";

/** The proxy's words for a refusal of `manage` are about options. */
function reworded(error) {
  throw error.param === "manage" ? new ApiError(BOTH, error.status, { param: error.param }) : error;
}

/** `name` is the key to change, as the proxy lists it. Without one, a key is made. */
export function KeyForm({ name: key }) {
  const { open, setToast } = usePage();
  const form = useForm(key ? TERMS : [NAME, READ_ONLY, ...TERMS], () => key ?? {});
  const isReadOnly = form.shown(READ_ONLY);
  const back = () => open("Keys");

  async function make() {
    const name = NAME.kind.read(form.shown(NAME)) ?? "";
    const body = isReadOnly ? { name, read_only: true } : { ...form.settings(), name };
    // Even if the form has been closed meanwhile, since the secret cannot be had again.
    open(Secret, await admin("POST", ["keys"], { body }).catch(reworded));
  }
  async function change() {
    const body = form.changes();
    if (form.changed.length) {
      await admin("PATCH", ["keys", key.name], { body }).catch(reworded);
      setToast({ text: `Changed ${key.name}.` });
    }
    if (form.element.current) back();
  }
  async function submit() {
    const { error } = await (key ? form.run(change, `${key.name} was not changed.`) : form.run(make, "No key was made."));
    if (error && !form.element.current) setToast({ text: error.message, isError: true });
  }

  const noted = (field) =>
    field.name === "expires" && new Date(form.shown(field)) < Date.now()
      ? { ...field, hint: "That is in the past, so the key does not work" }
      : { ...field, autofocus: key && field.name === "tokens_per_day" };
  return html`<${FormDialog}
    title=${key ? `Terms of ${key.name}` : "New API key"}
    form=${form}
    leave=${back}
    submit=${submit}
    buttons=${html`<${Button} class="primary" busy=${form.busy}>${key ? "Save" : "Make key"}<//>`}
  >
    <${Fields} form=${form} fields=${[...(key ? [] : [NAME, READ_ONLY]), ...(isReadOnly ? [] : TERMS.map(noted))]} />
  <//>`;
}

function Secret({ name: made }) {
  const page = usePage();
  const done = () => page.open("Keys");
  // A stray click beside the dialog, which brings no event, must not lose the secret.
  const close = (event) => event && done();
  return html`<${Page.Provider} value=${{ ...page, close }}><${Dialog} title="The key for ${made.name}">
    <p>Copy it now. The proxy keeps only its hash, so it is shown only this once.</p>
    <${Copyable} text=${made.key} label="the new key" />
    <p class="soft">Its client needs this base URL too.</p>
    <${Copyable} text=${new URL("v1", location.href).href} label="the base URL" />
    ${made.closed_the_proxy &&
    html`<p class="toned warning">
      This is the first key. From now on every client needs one, but for those at the
      proxy's <code>--keyless</code> addresses.
    </p>`}
    <div class="buttons"><button class="primary" onClick=${done}>Done</button></div>
  <//><//>`;
}

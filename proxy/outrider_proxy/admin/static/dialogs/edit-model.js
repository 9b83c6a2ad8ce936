// Changing a model's settings. A change can be saved once its plan has been shown.

import { FormDialog } from "../forms/fields.js";
import { useForm } from "../forms/form.js";
import { FIELDS, flattened, sortOf } from "../forms/model-fields.js";
import { Changes, ModelSettings, Preview, stored, usePreview } from "../forms/model-settings.js";
import { admin, ApiError } from "../lib/api.js";
import { Button, Dialog, Failure } from "../lib/controls.js";
import { number } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, usePage } from "../lib/view.js";

export function EditModel({ name }) {
  const { value, error } = usePolled(() => admin("GET", ["models", name, "settings"]), 0);
  if (value) return html`<${Editor} name=${name} ...${value} />`;
  return html`<${Dialog} title="Settings of ${name}">
    ${error ? html`<${Failure} error=${error} />` : html`<p class="faint">Reading its settings…</p>`}
  <//>`;
}

/** An empty field shows what holds in its place. */
function notes(model, sort, inherited) {
  const more = Object.fromEntries(FIELDS.map((field) => [field.name, {}]));
  if (model?.context && !model.settings.context) more.context.placeholder = `auto: ${number(model.context)}`;
  for (const field of FIELDS) {
    if (inherited[field.name] != null) more[field.name].placeholder = field.kind.show(inherited[field.name]);
  }
  if (inherited.system && sort === "files") more.system.hint = "Left empty, it is the registry's. A space means none";
  if (model?.suspended_replicas) more.replicas.hint = `${model.suspended_replicas} before it was unloaded`;
  more.source.hint = "Another one serves other files under this name";
  more[sort === "variant" ? "system" : "context"].autofocus = true;
  return more;
}

function Editor({ name, settings, inherited }) {
  const { status, open, refresh, setToast } = usePage();
  const form = useForm(FIELDS, () => flattened(settings));
  const [found, preview] = usePreview(form);
  const sort = sortOf(form.typed.source ?? settings.source);
  const back = () => open("ModelDetails", name);

  function askPlan() {
    if (!form.changed.length) throw new ApiError("No setting has been changed.", 400);
    return admin("POST", ["models", name, "preview"], { body: form.changes() });
  }
  async function save() {
    const saved = await admin("PATCH", ["models", name], { body: form.changes() });
    await refresh();
    setToast(stored(`Changed ${name}.`, saved));
    if (form.element.current) back();
  }
  async function submit() {
    if (!found) return preview(askPlan);
    const { error } = await form.run(save, `${name} was not changed.`);
    if (error && !form.element.current) setToast({ text: error.message, isError: true });
  }

  const model = status.models.find((each) => each.name === name);
  const more = notes(model, sort, flattened(inherited));
  return html`<${FormDialog}
    title="Settings of ${name}"
    form=${form}
    leave=${back}
    submit=${submit}
    doing=${found ? "Saving…" : "Planning…"}
    buttons=${html`<${Button} class="primary" busy=${form.busy}>${found ? "Save" : "Preview change"}<//>`}
  >
    <${ModelSettings} form=${form} sort=${sort} more=${more} />
    <${Preview} found=${found} sort=${sort} replicas=${model?.replicas}><${Changes} form=${form} /><//>
  <//>`;
}

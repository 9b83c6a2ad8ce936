// Adding a model or a variant, with a preview of where it would run.

import { FormDialog } from "../forms/fields.js";
import { useForm } from "../forms/form.js";
import { FIELDS, NAME, sortOf } from "../forms/model-fields.js";
import { ModelSettings, Preview, stored, usePreview } from "../forms/model-settings.js";
import { admin, ApiError } from "../lib/api.js";
import { Button } from "../lib/controls.js";
import { html, usePage } from "../lib/view.js";

/** The name of a source's file, or else of its repository. */
function nameFor(source) {
  const path = source.trim().split(/[?#]/)[0].replace(/^(ollama|attached):/, "");
  if (sortOf(path) === "variant") return "";
  const last = path.replace(/(\/[^/]+\/[^/]+)\/tree\/.*/, "$1").split("/").findLast(Boolean) ?? "";
  return last.replace(/(-\d{5}-of-\d{5})?\.gguf$|:latest$|@[^:]*/gi, "").toLowerCase();
}

const Browse = () => {
  const { open } = usePage();
  return html`<button type="button" onClick=${() => open("Available")}>Choose from what the hosts have</button>`;
};

/** `name` is a source to start from. */
export function AddModel({ name: given = "" }) {
  const { close, refresh, setToast } = usePage();
  const form = useForm([NAME, ...FIELDS], ({ source = given }) => ({
    source: given,
    replicas: sortOf(source) === "files" ? 1 : 0,
  }));
  const [found, preview] = usePreview(form);
  const source = form.typed.source ?? given;
  const sort = sortOf(source);

  function body() {
    const settings = form.settings();
    const name = settings.name ?? nameFor(source);
    if (!settings.source) throw new ApiError("Say where the model comes from.", 400, { param: "source" });
    if (!name) throw new ApiError("Give it a name.", 400, { param: "name" });
    return { ...settings, name };
  }
  async function add() {
    const added = await admin("POST", ["models"], { body: body() });
    await refresh();
    setToast(stored(`Added ${added.name}.`, added));
    if (form.element.current) close();
  }
  async function submit(action) {
    if (action === "preview") return preview(() => admin("POST", ["preview"], { body: body() }));
    const { error } = await form.run(add, "It was not added.");
    if (error && !form.element.current) setToast({ text: error.message, isError: true });
  }

  const more = {
    source: { autofocus: !given, Extra: !form.changed.length && !given && Browse },
    name: { autofocus: Boolean(given), placeholder: nameFor(source) },
  };
  return html`<${FormDialog}
    title=${sort === "variant" ? "Add a variant" : "Add a model"}
    form=${form}
    submit=${submit}
    doing=${sort === "files" && "Reading its header…"}
    buttons=${html`<${Button} value="preview" busy=${form.busy}>Preview plan<//>
      <${Button} class="primary" busy=${form.busy}>Add<//>`}
  >
    <${ModelSettings} form=${form} sort=${sort} isNew more=${more} />
    <${Preview} found=${found} sort=${sort} isNew />
  <//>`;
}

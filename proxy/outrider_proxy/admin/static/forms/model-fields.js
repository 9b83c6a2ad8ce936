// Every setting of a model, in the groups in which the form shows them.

import { html, useRef } from "../lib/view.js";
import * as kinds from "./kinds.js";

const { check, choice, number, text } = kinds;
const named = (...values) => Object.fromEntries(values.map((each) => [each, each]));
// The proxy's limit is 256 Ki characters, and says so. This only keeps a model's file out of the field.
const LARGEST_TEMPLATE = 2 ** 20;

/** "variant", "attached" or "files": which settings a source has. */
export const sortOf = (source = "") =>
  ({ "model:": "variant", "attached:": "attached" })[source.trim().match(/^\w+:/)?.[0]] ?? "files";

// A field's `sorts` are those that take it.
const ANY = ["files", "attached", "variant"];
const PLACED = ["files", "attached"];

function TemplateFile({ set }) {
  const input = useRef(null);
  async function load({ target }) {
    const [file] = target.files;
    if (file) set(await file.slice(0, LARGEST_TEMPLATE).text());
    target.value = "";
  }
  return html`<button type="button" onClick=${() => input.current.click()}>Read a file…</button>
    <input ref=${input} type="file" hidden onChange=${load} onCancel=${(event) => event.stopPropagation()} />`;
}

export const NAME = { name: "name", label: "Name", kind: text, sorts: ANY, width: "half", hint: "What clients ask for" };

const MAIN = [
  {
    name: "source", option: "SOURCE", label: "Source", kind: text, sorts: ANY, width: "wide",
    placeholder: "HuggingFaceTB/SmolLM2-360M-Instruct",
    hint: "A Hugging Face repository, the URL or path of a GGUF file, `ollama:NAME`, `attached:NAME` or `model:BASE`",
  },
  { name: "aliases", option: "--alias", label: "Aliases", kind: kinds.list, sorts: ANY, width: "half", placeholder: "none", hint: "Other names for it, with commas between" },
  { name: "context", label: "Context", kind: kinds.tokens, sorts: PLACED, placeholder: "auto", hint: "Tokens, as 32k" },
  { name: "slots", label: "Slots", kind: number, sorts: PLACED, placeholder: "auto", hint: "Requests at once" },
  { name: "replicas", label: "Keep loaded", kind: number, sorts: PLACED, standard: 0, hint: "0 loads on demand" },
  { name: "on", label: "Only on hosts", kind: kinds.list, sorts: PLACED, placeholder: "any", hint: "`host` or `host:gpu`" },
];

const ANSWERS = [
  { name: "system", label: "System prompt", kind: kinds.prose, sorts: ANY, width: "wide", hint: "For chats that bring none" },
  { name: "inherit", label: "Take what is left empty from its base", kind: check, sorts: ["variant"], width: "wide", standard: true },
  { name: "fallback", label: "Fallback", kind: text, sorts: ANY, width: "half", placeholder: "none", hint: "The model that answers while this one has no working place" },
];

const sampling = (name, more) => ({
  name: `defaults.${name}`, option: `--default ${name}`, label: name, kind: number, sorts: ANY, ...more,
});
const ONE_A_LINE = { kind: kinds.sequences, width: "half", isCode: true, hint: "One a line. Write a line break as `\\n`" };

const SAMPLING = [
  ..."temperature top_p top_k min_p max_tokens repeat_penalty seed".split(" ").map((name) => sampling(name)),
  sampling("reasoning_effort", { kind: text, suggestions: ["none", "low", "medium", "high"] }),
  sampling("stop", ONE_A_LINE),
  sampling("chat_template_kwargs", { kind: kinds.json, width: "half", isCode: true, hint: 'JSON, as `{"enable_thinking": false}`' }),
];

const RARE_SAMPLING = [
  ...`presence_penalty frequency_penalty repeat_last_n typical_p top_n_sigma min_keep dynatemp_range
    dynatemp_exponent xtc_probability xtc_threshold adaptive_target adaptive_decay dry_multiplier dry_base
    dry_allowed_length dry_penalty_last_n mirostat mirostat_tau mirostat_eta`.split(/\s+/).map((name) => sampling(name)),
  sampling("dry_sequence_breakers", ONE_A_LINE),
  sampling("samplers", { kind: kinds.list, width: "half", hint: "Their order, as `top_k, temperature`" }),
];

const PLACEMENT = [
  { name: "prefer", label: "Prefer", kind: choice({ "fewest-gpus": "fewest GPUs", speed: "speed" }), standard: "fewest-gpus" },
  { name: "priority", label: "Priority", kind: number, standard: 0, hint: "A higher one takes memory from a lower" },
  { name: "max_replicas", label: "Max replicas", kind: number, sorts: PLACED, placeholder: "as kept", hint: "While requests queue" },
  { name: "idle_seconds", label: "Idle seconds", kind: number, sorts: PLACED, standard: 900, hint: "Until spare replicas unload" },
  { name: "min_speed", label: "Min speed", kind: number, placeholder: "any", hint: "Tokens/s of answers" },
  { name: "min_prompt_speed", label: "Min prompt speed", kind: number, placeholder: "any", hint: "Tokens/s of prompts" },
  { name: "attached", label: "Also on attached servers", kind: kinds.list, sorts: PLACED, width: "half", placeholder: "none", hint: "What those servers call this model" },
  { name: "gpu_only", label: "GPUs only", kind: check, width: "wide", hint: "Never wholly or partly on the CPU" },
];

const ENGINE = [
  { name: "engine", label: "Engine", kind: choice({ "": "any", ...named("xllamacpp", "llama-server", "llama-cpp-python") }) },
  { name: "kv_type", label: "Cache type", kind: choice(named(..."f16 bf16 f32 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl".split(" "))), standard: "f16", hint: "q8_0 about halves it" },
  { name: "pooling", label: "Pooling", kind: choice({ "": "as the model says", ...named("mean", "cls", "last", "rank") }), sorts: PLACED, width: "half", hint: "For embeddings; `rank` for reranking" },
  { name: "flash_attention", label: "Flash attention", kind: check, standard: true, width: "wide", hint: "Where the GPU has a kernel for it" },
  {
    name: "draft", label: "Draft", kind: text, width: "half", placeholder: "none", suggestions: ["ngram", "mtp"],
    hint: "Guesses tokens ahead: `ngram`, `mtp` or a small model's source. Logprobs are then refused",
  },
  { name: "projector", label: "Projector", kind: text, width: "half", placeholder: "the model's own", suggestions: ["none"], hint: "A vision model's mmproj file, or `none`" },
  { name: "adapters", option: "--adapter", label: "LoRA adapters", kind: kinds.lines, width: "half", hint: "One GGUF file a line. `none` drops the model's own" },
  { name: "engine_args", option: "--engine-arg", label: "Engine arguments", kind: kinds.commandLine, width: "half", isCode: true, hint: "llama-server's flags, as `--rope-scale 2`" },
  { name: "chat_template", label: "Chat template", kind: { ...kinds.prose, read: (typed) => (typed.trim() ? typed : null) }, width: "wide", isCode: true, placeholder: "the model's own", hint: "Jinja", Extra: TemplateFile },
];

export const GROUPS = [
  { id: "main", fields: MAIN },
  { id: "answers", title: "System prompt and fallback", fields: ANSWERS },
  { id: "sampling", title: "Sampling", note: "Each holds for requests that leave it out.", fields: SAMPLING },
  { id: "rare", title: "More sampling", fields: RARE_SAMPLING },
  { id: "placement", title: "Placement and replicas", fields: PLACEMENT },
  { id: "engine", title: "Engine", fields: ENGINE },
];

export const FIELDS = GROUPS.flatMap((group) => group.fields);

export const takes = (sort, field) => (field.sorts ?? ["files"]).includes(sort);

/** Settings by the names of their fields. */
export const flattened = ({ defaults = {}, ...rest }) => ({
  ...rest,
  ...Object.fromEntries(Object.entries(defaults).map(([name, value]) => [`defaults.${name}`, value])),
});

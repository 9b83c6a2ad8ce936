// Downloading a model's files without loading it. A download goes on when its drawer is closed.

import { ApiError, send } from "../lib/api.js";
import { Failure, Prose } from "../lib/controls.js";
import { bytes, joined, percent } from "../lib/format.js";
import { html, useEffect, usePage, useState } from "../lib/view.js";

// The proxy sends a line at least every 10 s.
const SILENCE_MS = 60_000;
const STATES = { waiting: "Waiting", downloading: "Downloading", hashing: "Checking", converting: "Converting" };

// By model: `step`, `warnings` and `stop` while it runs, and then `error` if it failed.
const pulls = new Map();
const changes = new EventTarget();

function tell(name, pull) {
  pulls.set(name, pull);
  changes.dispatchEvent(new Event("change"));
}

/** Posts to a route that answers with lines of JSON, and gives each. */
export async function* follow(name, verb, stopper = new AbortController()) {
  const watch = () => setTimeout(() => stopper.abort("silence"), SILENCE_MS);
  let [timer, rest] = [watch(), ""];
  try {
    const path = `admin/api/models/${encodeURIComponent(name)}/${verb}`;
    const response = await send(path, { method: "POST", signal: stopper.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const next = () => reader.read().catch(() => ({ done: true }));
    for (let read = await next(); !read.done; read = await next()) {
      clearTimeout(timer);
      timer = watch();
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter(Boolean).map((each) => JSON.parse(each))) {
        if (line.error) throw new ApiError(line.error.message, 500);
        yield line;
      }
    }
  } finally {
    clearTimeout(timer);
  }
}

async function run(name, setToast) {
  const [stopper, warnings] = [new AbortController(), []];
  const show = (step) => tell(name, { step, warnings, stop: () => stopper.abort("stopped") });
  show({ state: "waiting" });
  try {
    for await (const step of follow(name, "pull", stopper)) {
      if (step.state === "warning") warnings.push(step.message);
      else if (step.state !== "done") show(step);
      else {
        setToast({ text: step.host ? `${name} is on ${step.host}.` : `${name} has no files to download.` });
        return tell(name, { warnings });
      }
    }
    throw new ApiError("The link to the proxy broke. Download again to go on from there.");
  } catch (cause) {
    if (stopper.signal.reason === "stopped") return tell(name, {});
    const error = { message: `${name} was not downloaded. ${cause.message}` };
    tell(name, { error, warnings });
    if (!document.querySelector(".pull")) setToast({ text: error.message, isError: true });
  }
}

export function usePull(name) {
  const { setToast } = usePage();
  const [, setTurn] = useState();
  useEffect(() => {
    changes.addEventListener("change", setTurn);
    return () => changes.removeEventListener("change", setTurn);
  }, []);
  return { ...pulls.get(name), start: () => pulls.get(name)?.step || run(name, setToast) };
}

export function PullProgress({ pull: { step, warnings = [], error, stop } }) {
  const share = step?.total_bytes && (step.done_bytes ?? 0) / step.total_bytes;
  return html`<div class="pull">
    ${step &&
    html`<div class="panel">
      <b>${joined(STATES[step.state] ?? step.state, step.host)}</b>
      <button onClick=${stop}>Stop</button>
      ${step.total_bytes
        ? html`<progress key="known" aria-label="Download" value=${share}></progress>`
        : html`<progress key="unknown" aria-label="Download"></progress>`}
      <small>${joined(step.total_bytes && `${percent(share)} of ${bytes(step.total_bytes)}`, "It goes on while this tab is open")}</small>
    </div>`}
    ${warnings.map((each) => html`<p class="toned warning"><${Prose} text=${each} /></p>`)}
    <${Failure} error=${error} />
  </div>`;
}

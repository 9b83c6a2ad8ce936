// One answer, streamed through /v1 as any client would ask for it.

import { admin, ApiError, events, send } from "../lib/api.js";

// The proxy sends something every 10 s, or after 45 s if the model has a fallback.
const SILENCE_MS = 120_000;
const RECORD_TRIES = 3;
const RECORD_RETRY_MS = 250;

/** Yields what is new about the answer: its text so far, where it comes from, and how it ended. */
export async function* streamAnswer(model, turns, signal) {
  const began = performance.now();
  const messages = turns.map((turn) => message(turn, model.sees));
  const body = { model: model.name, messages, stream: true, stream_options: { include_usage: true } };
  const silence = new AbortController();
  let timer;
  function expectMore() {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), SILENCE_MS);
  }

  try {
    expectMore();
    const either = AbortSignal.any([signal, silence.signal]);
    const response = await send("v1/chat/completions", { method: "POST", body, signal: either });
    const [id, host, warning] = ["Request-Id", "Outrider-Host", "Outrider-Warning"].map((name) =>
      response.headers.get(`X-${name}`),
    );
    yield { id, host, warning };

    let [content, reasoning, firstAt] = ["", "", null];
    for await (const { choices: [choice], usage, model: by } of events(response)) {
      expectMore();
      content += choice?.delta.content ?? "";
      reasoning += choice?.delta.reasoning_content ?? "";
      if (!firstAt && (content || reasoning)) {
        firstAt = performance.now();
        yield { model: by, firstTokenSeconds: (firstAt - began) / 1000 };
      }
      yield separated(content, reasoning);
      if (choice?.finish_reason) yield { ending: choice.finish_reason };
      if (usage) yield { usage, seconds: firstAt && (performance.now() - firstAt) / 1000 };
    }
  } catch (error) {
    if (silence.signal.aborted) throw new ApiError(`The proxy sent nothing for ${SILENCE_MS / 1000} s. Check the network to it.`);
    throw error instanceof ApiError ? error : new ApiError("The connection to the proxy broke. Check that it runs.");
  } finally {
    clearTimeout(timer);
  }
}

function message({ role, content, images = [] }, sees) {
  if (!sees || !images.length) return { role, content };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

/** Some attached servers leave the reasoning at the start of the text, in tags. */
function separated(content, reasoning) {
  const found = !reasoning && content.match(/^\s*<think>(.*?)(?:<\/think>|$)/s);
  return found ? { reasoning: found[1].trim(), content: content.slice(found[0].length) } : { content, reasoning };
}

/** The hosts of an ended answer. A stream does not show a move, but the proxy's record of it does. */
export async function hostsOf(id) {
  for (let tries = 0; tries < RECORD_TRIES; tries++) {
    const { requests } = await admin("GET", ["requests"]).catch(() => ({ requests: [] }));
    const record = requests.find((each) => each.id === id);
    if (record) return { host: record.host, resumedOn: record.resumed_on };
    await new Promise((resume) => setTimeout(resume, RECORD_RETRY_MS));
  }
  return {};
}

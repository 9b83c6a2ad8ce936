// The tab's one conversation. It outlives the dialog and a reload, until Clear or signing out.

import { session } from "../lib/api.js";
import { useLayoutEffect, useState } from "../lib/view.js";
import { hostsOf, streamAnswer } from "./answer.js";
import { readImage } from "./images.js";

const STORED_AS = "outrider.chat";
const MOST_IMAGES = 4;
// A growing answer is parsed whole for each drawing, so a longer one is drawn less often.
const DRAW_MS = 40;
const CHARACTERS_PER_MS = 100;

const NO_DRAFT = { content: "", images: [] };
const EMPTY = { model: null, turns: [], draft: NO_DRAFT, error: null, running: null, reading: 0 };

let state = { ...EMPTY, ...restored() };
let show = () => {};
let drawing = null;

/** An answer among the `turns` has an `ending` once it is over: the API's, "stopped" or "broken". */
export function useConversation() {
  const [, setShown] = useState(state);
  useLayoutEffect(() => {
    show = () => setShown(state);
    return () => (show = () => {});
  }, []);
  return state;
}

function change(changes) {
  state = { ...state, ...changes };
  show();
  if ("turns" in changes) store();
}

export const choose = (model) => change({ model, error: null });
export const write = (content) => change({ draft: { ...state.draft, content } });
export const stop = () => state.running?.abort();

/** Leaves the model, and what is being written. */
export function clear() {
  stop();
  change({ turns: [], error: null, running: null });
}

export function forgetConversation() {
  stop();
  change({ ...EMPTY, reading: state.reading });
}

const setImages = (images) => change({ draft: { ...state.draft, images } });
export const detach = (image) => setImages(state.draft.images.filter((each) => each !== image));

export async function attach(files, model) {
  if (!model.sees) return change({ error: blind(model) });
  change({ error: null, reading: state.reading + 1 });
  for (const file of files) {
    try {
      const image = await readImage(file);
      if (state.draft.images.length >= MOST_IMAGES) {
        change({ error: { message: `A message takes ${MOST_IMAGES} images. Send ${file.name} with the next one.` } });
        break;
      }
      setImages([...state.draft.images, image]);
    } catch (error) {
      change({ error });
    }
  }
  change({ reading: state.reading - 1 });
}

const blind = ({ name }) => ({ message: `${name} cannot see images. Choose a model that can, or send only text.` });

export function sendDraft(model) {
  const { turns, draft, running, reading } = state;
  const question = { role: "user", content: draft.content.trim(), images: draft.images };
  if (running || reading || !(question.content || question.images.length)) return;
  if (question.images.length && !model.sees) return change({ error: blind(model) });
  change({ draft: NO_DRAFT });
  answer(model, [...turns, question], () => ({ turns, draft: together(question, state.draft) }));
}

export function answerAgain(model) {
  const { turns, running } = state;
  if (!running) answer(model, turns.slice(0, -1), () => ({ turns }));
}

/** A message that came to nothing goes back into the box, before what has been typed since. */
const together = (unsent, draft) => ({
  content: [unsent.content, draft.content].filter(Boolean).join("\n"),
  images: [...unsent.images, ...draft.images],
});

/** `undone()` gives the state to go back to if no word of an answer comes. */
async function answer(model, asked, undone) {
  const running = new AbortController();
  const { name, context } = model;
  const reply = { role: "assistant", content: "", reasoning: "", model: name, context, began: Date.now() };
  change({ model: name, turns: [...asked, reply], error: null, running });

  let error = null;
  try {
    for await (const news of streamAnswer(model, asked, running.signal)) {
      Object.assign(reply, news);
      drawSoon(reply);
    }
  } catch (failure) {
    if (!running.signal.aborted) error = { ...failure, message: failure.message, model: name, context };
    reply.ending ??= error ? "broken" : "stopped";
  }
  if (state.running !== running) return;

  reply.ending ??= "stop";
  const isVoid = !reply.content && !reply.reasoning && (error || running.signal.aborted);
  change({ turns: state.turns, error, running: null, ...(isVoid && undone()) });
  if (isVoid || !reply.id) return;
  Object.assign(reply, await hostsOf(reply.id));
  change({ turns: state.turns });
}

function drawSoon({ content, reasoning }) {
  drawing ??= setTimeout(
    () => {
      drawing = null;
      change({});
    },
    DRAW_MS + (content.length + reasoning.length) / CHARACTERS_PER_MS,
  );
}

function restored() {
  if (!session.token) sessionStorage.removeItem(STORED_AS);
  return JSON.parse(sessionStorage.getItem(STORED_AS));
}

/** A tab may store about 5 MB. Beyond that the images are left out, and then everything. */
function store() {
  const { model, draft } = state;
  const turns = state.turns.map((turn) => (turn.role === "assistant" ? { ending: "stopped", ...turn } : turn));
  const textOf = (turn) => (turn.images?.length ? { ...turn, images: [], hasLostImages: true } : turn);
  sessionStorage.removeItem(STORED_AS);
  if (!session.token) return;
  for (const kept of [{ turns, draft }, { turns: turns.map(textOf), draft: textOf(draft) }]) {
    try {
      return sessionStorage.setItem(STORED_AS, JSON.stringify({ model, ...kept }));
    } catch (error) {
      if (error.name !== "QuotaExceededError") throw error;
    }
  }
}

// For what has been typed or has arrived since the last turn ended.
addEventListener("pagehide", store);

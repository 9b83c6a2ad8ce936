// One call to the proxy at a time for a control or a form, and the error that it ended in.

import { ANSWERED } from "./api.js";
import { guardedDuring } from "./presses.js";
import { useEffect, useRef, useState } from "./view.js";

const READING_MS = 4000;

/** Calls `clear` when the proxy answers again, if `error` says that it does not. */
export function useUntilAnswered(error, clear) {
  useEffect(() => {
    if (error?.status !== 0 || error.mayBeDone) return;
    const timer = setTimeout(() => addEventListener(ANSWERED, clear), READING_MS);
    return () => {
      clearTimeout(timer);
      removeEventListener(ANSWERED, clear);
    };
  }, [error]);
}

/**
 * `run(work, failed)` does nothing while an earlier run is `busy`, and gives `{ value }` or
 * `{ error }`. The error's message starts with `failed`, which says what was not done.
 */
export function useRequest() {
  const [{ busy = false, error = null }, setState] = useState({});
  // State changes only at the next render, which a second press can come before.
  const isRunning = useRef(false);
  const clear = () => setState({ busy: isRunning.current });
  useUntilAnswered(error, clear);

  async function run(work, failed = "") {
    if (isRunning.current) return {};
    isRunning.current = true;
    setState({ busy: true });
    const outcome = await guardedDuring(work).then(
      (value) => ({ value }),
      (cause) => {
        const message = cause.mayBeDone ? cause.message : `${failed} ${cause.message}`.trim();
        return { error: { ...cause, message, reason: cause.message } };
      },
    );
    isRunning.current = false;
    setState({ error: outcome.error });
    return outcome;
  }
  return { busy, error, run, clear };
}

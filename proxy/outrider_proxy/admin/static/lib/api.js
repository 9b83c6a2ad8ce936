// Calls to the proxy. The session is a bearer token and no cookie, so other sites cannot ride it.

const STORED_AS = "outrider.session";
// Adding a model waits for a host to read its header.
const ACTION_MS = 200_000;
const READ_MS = 8000;
const ENDED = "Your session has ended: the admin key was replaced, or the session was signed out or 30 days old.";

/** The window's event for each reply of the proxy. */
export const ANSWERED = "proxy-answered";

/** `status` is 0 if no reply came. `details` are the `code` and `param` of one that did. */
export class ApiError extends Error {
  constructor(message, status = 0, details = {}) {
    super(message);
    Object.assign(this, { status, ...details });
  }
}

export const session = {
  token: localStorage.getItem(STORED_AS),
  // Why the last session ended, unless it was signed out here.
  ending: null,
  onChange() {},

  /** Trades the admin key, or a link's code, for a session. Neither is kept. */
  async begin(secret) {
    const key = encodeURIComponent(secret.trim());
    const response = await send("admin/api/sign-in/sessions", { method: "POST", key });
    this.token = (await response.json()).token;
    localStorage.setItem(STORED_AS, this.token);
    this.onChange();
  },

  /** Ends the session on the proxy. If that fails it is kept, so that it can still be ended. */
  async end() {
    try {
      await send("admin/api/sign-out", { method: "POST" });
    } catch (error) {
      if (error.status !== 401) throw error;
    }
    this.forget();
  },

  forget(ending = null) {
    this.ending = ending;
    this.token = null;
    localStorage.removeItem(STORED_AS);
    this.onChange();
  },
};

// Another tab has signed in or out.
addEventListener("storage", () => {
  if (session.token) session.ending = ENDED;
  session.token = localStorage.getItem(STORED_AS);
  session.onChange();
});

/** The response, if it is a success. */
export async function send(path, { method = "GET", body, key = session.token, signal }) {
  let response;
  try {
    response = await fetch(path, {
      method,
      body: body && JSON.stringify(body),
      headers: { Authorization: `Bearer ${key}` },
      signal: signal ?? AbortSignal.timeout(method === "GET" ? READ_MS : ACTION_MS),
      cache: "no-store",
    });
  } catch (cause) {
    if (cause.name === "TimeoutError" && method !== "GET") {
      throw new ApiError("No reply came in time. The proxy may still do it.", 0, { mayBeDone: true });
    }
    throw new ApiError("The proxy does not answer. Check that it runs, and the network to it.");
  }
  dispatchEvent(new Event(ANSWERED));
  if (response.ok) return response;
  if (response.status === 401 && key === session.token) session.forget(ENDED);
  const reply = await response.json().catch(() => null);
  const { message = `HTTP ${response.status}.`, code, param } = reply?.error ?? {};
  throw new ApiError(message, response.status, { code, param });
}

/** For example `admin("POST", ["hosts", name, "drain"])`. */
export async function admin(method, parts, { body, query, signal } = {}) {
  const path = parts.map(encodeURIComponent).join("/");
  const search = query ? `?${new URLSearchParams(query)}` : "";
  return (await send(`admin/api/${path}${search}`, { method, body, signal })).json();
}

/** The data of each server-sent event of a response, until its end mark. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const data = block.replace(/^data: /, "");
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.message, response.status, { code: event.error.code });
      yield event;
    }
  }
  throw new ApiError("The stream broke off. Send the message again.");
}

// The entry point: the sign-in form, or the dashboard.

import { Dashboard } from "./dashboard.js";
import { session } from "./lib/api.js";
import { keepFocus } from "./lib/focus.js";
import { guardPresses } from "./lib/presses.js";
import { applyTheme } from "./lib/theme.js";
import { html, render, useEffect, useState } from "./lib/view.js";
import { SignIn } from "./sections/sign-in.js";

/** Takes a link's code out of the address bar and the history, and signs in with it. */
async function followLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code === null) return null;
  history.replaceState(null, "", location.pathname);
  try {
    await session.begin(code);
    return null;
  } catch (error) {
    return error.status === 401 ? "That link has been used, or has expired." : error.message;
  }
}

function App({ linkError }) {
  const [token, setToken] = useState(session.token);
  const [notice, setNotice] = useState(linkError);
  useEffect(() => {
    session.onChange = () => setToken(session.token);
    addEventListener("hashchange", async () => setNotice(await followLink()));
  }, []);
  useEffect(() => void (token && setNotice(null)), [token]);
  return token ? html`<${Dashboard} />` : html`<${SignIn} notice=${notice ?? session.ending} />`;
}

applyTheme();
guardPresses();
keepFocus();
render(html`<${App} linkError=${await followLink()} />`, document.body);

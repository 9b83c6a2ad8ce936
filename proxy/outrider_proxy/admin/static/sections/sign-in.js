// The form for those who came without a link.

import { session } from "../lib/api.js";
import { Button, Failure } from "../lib/controls.js";
import { useRequest } from "../lib/request.js";
import { html } from "../lib/view.js";

export function SignIn({ notice }) {
  const request = useRequest();
  const error = request.error?.status === 401 ? { message: "That is not this proxy's key." } : request.error;
  function submit(event) {
    event.preventDefault();
    request.run(() => session.begin(event.target.elements.key.value));
  }
  return html`<main class="sign-in">
    <form class="panel" onSubmit=${submit}>
      <img src="admin/static/icon.svg" alt="" width="40" height="40" />
      <h1>Sign in to Outrider</h1>
      <p class="soft">
        On the proxy's host, <code>outrider page</code> prints a link that signs in. Or paste the
        file <code>admin-key</code> from its data directory.
      </p>
      <label>Admin key<input name="key" type="password" autocomplete="current-password" required autofocus /></label>
      <${Failure} error=${error ?? (notice && { message: notice })} />
      <${Button} class="primary" busy=${request.busy}>Sign in<//>
    </form>
  </main>`;
}

// The command that joins a host.

import { admin } from "../lib/api.js";
import { Action, Copyable, Dialog, Failure } from "../lib/controls.js";
import { usePolled } from "../lib/hooks.js";
import { html } from "../lib/view.js";

export const AddHost = () => html`<${Dialog} title="Add a host"><${JoinCommand} canRotate /><//>`;

export function JoinCommand({ canRotate }) {
  const { value: join, error, refresh } = usePolled(() => admin("GET", ["join"]), 0);
  if (!join) return html`<${Failure} error=${error} />`;
  return html`<p class="soft">
      ${join.local_only
        ? html`Run this on the proxy's own machine. For others to join, start the proxy with${" "}
            <code>--lan</code>.`
        : "Install Outrider on the host and run this there. Keep the token secret."}
    </p>
    <${Copyable} text=${join.command} label="the join command" />
    ${canRotate &&
    html`<div class="buttons">
      <${Action}
        run=${() => admin("POST", ["rotate", "join-token"]).then(refresh)}
        done="The command has a new token."
        failed="The token was not replaced."
        confirm="Replace the join token?"
        warning="The old token adds no more hosts. Those that have joined stay."
      >
        Replace the token
      <//>
      <small>if it has got into the wrong hands</small>
    </div>`}`;
}

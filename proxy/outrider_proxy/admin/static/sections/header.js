// The bar at the top, and the sign under it when the proxy is lost.

import { session } from "../lib/api.js";
import { clock } from "../lib/format.js";
import { Icon } from "../lib/icons.js";
import { switchTheme } from "../lib/theme.js";
import { html, usePage, useState } from "../lib/view.js";

const Tool = ({ icon, label, press, kind = "plain" }) =>
  html`<button class=${kind} title=${label} aria-label=${label} onClick=${press}>
    <${Icon} name=${icon} /><span>${label}</span>
  </button>`;

export function Header() {
  const { status, lost, open } = usePage();
  const [failure, setFailure] = useState(null);
  const signOut = () => session.end().catch(setFailure);
  return html`<header class="top">
    <div class="bar">
      <span class="brand"><img src="admin/static/icon.svg" alt="" /><span>Outrider</span></span>
      ${status && !lost && html`<span class="state good live">Live</span>`}
      <nav aria-label="Actions">
        ${status &&
        html`<${Tool} icon="chat" label="Chat" press=${() => open("Chat")} />
          <${Tool} icon="key" label="API keys" press=${() => open("Keys")} />
          <${Tool} icon="usage" label="Usage" press=${() => open("Usage")} />
          <${Tool} icon="disk" label="Disk" press=${() => open("Disk")} />
          <${Tool} icon="host" label="Add host" press=${() => open("AddHost")} />
          <${Tool} icon="plus" label="Add model" press=${() => open("AddModel")} kind="primary" />`}
        <${Tool} icon="theme" label="Light or dark" press=${switchTheme} kind="plain terse" />
        <${Tool} icon="leave" label="Sign out" press=${signOut} kind="plain terse" />
      </nav>
    </div>
    ${failure &&
    html`<p class="lost" role="alert"><strong>You are still signed in.</strong> ${failure.message}</p>`}
    ${lost &&
    html`<p class="lost" role="alert">
      <strong>This page has lost the proxy.</strong>
      ${status && ` What you see is from ${clock(status.time)}.`} It keeps trying.
    </p>`}
  </header>`;
}

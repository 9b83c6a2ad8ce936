// The signed-in page: its sections, the one open dialog, and the outcome of the last action.

import { forgetConversation } from "./chat/conversation.js";
import { AddModel } from "./dialogs/add-model.js";
import { Available } from "./dialogs/available.js";
import { Chat } from "./dialogs/chat.js";
import { Disk } from "./dialogs/disk.js";
import { EditModel } from "./dialogs/edit-model.js";
import { HostDetails } from "./dialogs/host.js";
import { AddHost } from "./dialogs/join.js";
import { Keys } from "./dialogs/keys.js";
import { ModelDetails } from "./dialogs/model.js";
import { Usage } from "./dialogs/usage.js";
import { Question, Toast } from "./lib/controls.js";
import { useFleet } from "./lib/fleet.js";
import { useUntilAnswered } from "./lib/request.js";
import { html, Page, useEffect, useState } from "./lib/view.js";
import { FirstSteps } from "./sections/first-steps.js";
import { Header } from "./sections/header.js";
import { Hosts } from "./sections/hosts.js";
import { Models } from "./sections/models.js";
import { Requests } from "./sections/requests.js";
import { Timeline } from "./sections/timeline.js";
import { Verdict } from "./sections/verdict.js";

const DIALOGS = { AddHost, AddModel, Available, Chat, Disk, EditModel, HostDetails, Keys, ModelDetails, Usage };
const TOAST_MS = 4000;

export function Dashboard() {
  const fleet = useFleet();
  const [dialog, setDialog] = useState(null);
  const [toast, setToast] = useState(null);
  const [question, setQuestion] = useState(null);
  useEffect(() => forgetConversation, []);
  useUntilAnswered(toast?.error, () => setToast(null));
  useEffect(() => {
    // An error has no time limit: it may hold a command to copy.
    const timer = toast && !toast.isError && setTimeout(() => setToast(null), TOAST_MS);
    return () => clearTimeout(timer);
  }, [toast]);

  const page = {
    ...fleet,
    toast,
    setToast,
    ask: (asked) => new Promise((answer) => setQuestion({ ...asked, answer })).finally(() => setQuestion(null)),
    open: (kind, name) => setDialog({ View: DIALOGS[kind] ?? kind, name }),
    close: () => setDialog(null),
  };
  const { status, lost } = fleet;
  const isNew = status && !(status.hosts.length && status.models.length);
  return html`<${Page.Provider} value=${page}>
    <${Header} />
    <main class=${lost ? "stale" : ""}>
      <${Verdict} />
      ${isNew && html`<${FirstSteps} />`}
      ${status &&
      status.hosts.length + status.models.length > 0 &&
      html`<div class="columns">
        <div class="fleet">
          ${status.models.length > 0 && html`<${Models} />`}
          ${status.hosts.length > 0 && html`<${Hosts} />`}
          ${status.models.length > 0 && html`<${Requests} />`}
        </div>
        <${Timeline} />
      </div>`}
    </main>
    ${dialog
      ? html`<${dialog.View} key=${dialog.name} name=${dialog.name} />`
      : html`<${Toast} />`}
    ${question && html`<${Question} ...${question} />`}
  <//>`;
}

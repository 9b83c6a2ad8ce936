// Line icons on a grid of 24.

import { html } from "./view.js";

const PATHS = {
  good: "m5.5 12.5 4.5 4.5 8.5-9.5",
  warning: "M12 5.5v8M12 18.4v.1",
  critical: "m7 7 10 10M17 7 7 17",
  notice: "M12 11v7.5M12 6v.1",
  quiet: "M6 12v.1M12 12v.1M18 12v.1",
  close: "m6 6 12 12M18 6 6 18",
  plus: "M12 5v14M5 12h14",
  chat: "M4 5h16v11h-9l-4.5 4v-4H4z",
  host: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5v.1M8 16.5v.1",
  key: "M12 12a4 4 0 1 1-8 0 4 4 0 0 1 8 0h9v4M17 12v3",
  usage: "M5 20v-7M12 20V5M19 20V10",
  disk: "M4 6.5C4 3.2 20 3.2 20 6.5v11c0 3.3-16 3.3-16 0zM4 6.5c0 3.3 16 3.3 16 0M4 12c0 3.3 16 3.3 16 0",
  theme: "M20 14.5A8.5 8.5 0 1 1 9.5 4 6.8 6.8 0 0 0 20 14.5z",
  leave: "M10 4H5v16h5M10 12h10m-4-4 4 4-4 4",
};

export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;

// Preact, with templates in place of JSX. Values in a template are always text, never markup.

import { useContext } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { createContext, h } from "../vendor/preact.js";

export { useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
export { render } from "../vendor/preact.js";

export const html = htm.bind(h);

/** What `useFleet` gives, and the dashboard's means to open a dialog, ask a question or show a toast. */
export const Page = createContext(null);
export const usePage = () => useContext(Page);

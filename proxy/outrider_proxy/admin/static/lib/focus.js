// When the element with the focus leaves the page, the nearest part that is left takes it.

export function keepFocus() {
  let trail = [];
  addEventListener("focusin", (event) => (trail = event.composedPath()));
  addEventListener("focusout", ({ target }) =>
    queueMicrotask(() => target.isConnected && target === trail[0] && (trail = [])),
  );
  new MutationObserver(() => {
    if (!trail.length || trail[0].isConnected || document.activeElement !== document.body) return;
    const heir =
      trail.find((each) => each.isConnected && each.matches?.("article, section, dialog")) ??
      document.querySelector("dialog[open]") ??
      document.querySelector("main");
    heir.tabIndex = -1;
    heir.focus({ preventScroll: true });
  }).observe(document.body, { childList: true, subtree: true });
}

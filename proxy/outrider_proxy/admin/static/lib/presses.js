// Drops the second press of a double click or a double Enter, whatever has come under it since.

const SETTLE_MS = 600;
const NEAR_PX = 12;

// The last press of a button: where it was (nowhere, for a key), and until when it is guarded.
let last = null;

const isNear = (event) => Math.hypot(event.clientX - last.x, event.clientY - last.y) < NEAR_PX;
const isKey = (event) => event.type === "keydown" || event.detail === 0;

function dropRepeat(event) {
  const isGuarded = last && (performance.now() < last.until || event.repeat || event.detail > 1);
  if (!isGuarded || !(isKey(event) ? last.byKey : isNear(event))) return false;
  event.preventDefault();
  event.stopImmediatePropagation();
  return true;
}

export function guardPresses() {
  const on = (type, listener) => addEventListener(type, listener, true);
  on("mousedown", dropRepeat);
  on("click", (event) => {
    if (dropRepeat(event)) return;
    const { clientX: x, clientY: y } = event;
    const press = isKey(event) ? { byKey: true } : { x, y };
    last = event.target.closest("button") && { ...press, until: performance.now() + SETTLE_MS };
  });
  // Whoever has moved on, or typed, means the next press.
  on("keydown", (event) => (event.key === "Enter" ? dropRepeat(event) : event.key === " " || (last = null)));
  on("input", () => (last = null));
  on("mousemove", (event) => last && !last.byKey && !isNear(event) && (last = null));
}

/** Guards the last press until `work` is done and the page has settled from it. */
export async function guardedDuring(work) {
  const press = last ?? {};
  press.until = Infinity;
  try {
    return await work();
  } finally {
    press.until = performance.now() + SETTLE_MS;
  }
}

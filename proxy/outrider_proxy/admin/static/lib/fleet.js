// The page's picture of the fleet.

import { admin } from "./api.js";
import { usePolled } from "./hooks.js";

const EVERY_MS = 1000;
const HISTORY_SECONDS = 3600;

export function useFleet() {
  const { value, error, refresh } = usePolled(load, EVERY_MS);
  return { ...value, lost: error, refresh };
}

async function load(previous) {
  const [status, history, { requests }] = await Promise.all([
    admin("GET", ["status"]),
    admin("GET", ["history"], { query: { since: previous?.history.now ?? 0 } }),
    admin("GET", ["requests"]),
  ]);
  return { status, requests, history: merged(previous?.history, history) };
}

/** The proxy sends only the points that are new. */
function merged(earlier, { now, replicas }) {
  const known = new Map(earlier?.replicas.map((each) => [each.id, each.points]));
  let first = now;
  for (const series of replicas) {
    const next = series.points[0]?.[0] ?? Infinity;
    const isKept = ([time]) => time < next && time > now - HISTORY_SECONDS;
    series.points = [...(known.get(series.id) ?? []).filter(isKept), ...series.points];
    first = Math.min(first, series.points[0]?.[0] ?? now);
  }
  return { now, replicas, seconds: Math.min(HISTORY_SECONDS, now - first) };
}

export const isAway = (host) => ["lost", "offline", "reconnecting"].includes(host.state);

/** The proxy has just started, and does not know yet what some hosts run. */
export const isReconnecting = (status) => status.hosts.some((host) => host.state === "reconnecting");

/** A host's state, and its drain beside any other state. */
export function statesOf({ state, drain, leaving }) {
  const own = leaving && state === "draining" ? "stopping" : state;
  return own === "draining" ? [drain ?? own] : [own, ...(drain ? ["drained"] : [])];
}

/** Each replica that has a part on the host, with the devices of that part. */
export const replicasOn = (status, host) =>
  status.models.flatMap((model) =>
    model.replicas.flatMap((replica) =>
      replica.parts
        .filter((part) => part.host === host.name)
        .map(({ devices }) => ({ ...replica, devices, model: model.name })),
    ),
  );

export const sum = (items, pick) => items.reduce((total, each) => total + (pick(each) ?? 0), 0);

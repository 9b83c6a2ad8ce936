// What a model, or its requests, wait for.

import { isReconnecting } from "../lib/fleet.js";
import { count } from "../lib/format.js";

const STEPS = {
  pending: "the start",
  downloading: "the download",
  hashing: "the check of its files",
  converting: "the conversion",
  loading: "the load",
  checking: "its first test",
};

/** A sentence or two, or nothing if nothing waits. */
export function waitOf({ problem, queued, replicas }, status) {
  if (!replicas.length && isReconnecting(status)) return "Waiting for hosts to reconnect.";
  const lack = problem && asSentence(problem);
  if (!queued) return lack;
  const requests = `${count(queued, "request")} ${queued === 1 ? "waits" : "wait"}`;
  const starting = replicas.find((each) => each.state in STEPS);
  const awaited = [
    replicas.some((each) => each.state === "ready" && each.health !== "frozen") && "a free slot",
    starting && `${STEPS[starting.state]} on ${starting.host}`,
  ];
  return `${requests} for ${awaited.filter(Boolean).join(", or for ") || "a replica"}. ${lack ?? ""}`.trim();
}

/** The scheduler's passing reasons are clauses. Others may begin with a name, which keeps its case. */
const asSentence = (text) =>
  text.replace(/^(its?|memory|hosts) /, (word) => word[0].toUpperCase() + word.slice(1)).replace(/\.?$/, ".");

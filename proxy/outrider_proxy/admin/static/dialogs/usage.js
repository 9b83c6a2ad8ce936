// Requests and tokens over time, by key or by model.

import { admin } from "../lib/api.js";
import { Dialog, Failure } from "../lib/controls.js";
import { sum } from "../lib/fleet.js";
import { number } from "../lib/format.js";
import { usePolled } from "../lib/hooks.js";
import { html, useEffect, useMemo, usePage, useRef, useState } from "../lib/view.js";
import { UsageChart } from "./usage-chart.js";

const EVERY_MS = 10_000;
const DAY_MS = 86_400_000;
const DAILY_UP_TO = 90;
const COLOURED = 8;
const PERIODS = [["7", "7 days"], ["30", "30 days"], ["90", "90 days"], ["", "all time"]];
const MEASURES = {
  tokens: (row) => row.prompt_tokens + row.completion_tokens,
  "tokens in": (row) => row.prompt_tokens,
  "tokens out": (row) => row.completion_tokens,
  requests: (row) => row.requests,
};
const COLUMNS = { Requests: MEASURES.requests, In: MEASURES["tokens in"], Out: MEASURES["tokens out"] };

const dayNumber = (time) => Math.floor(new Date(time) / DAY_MS);
const dateOf = (day) => new Date(day * DAY_MS).toLocaleDateString([], { timeZone: "UTC", month: "short", day: "numeric" });
const same = (values) => values.map((each) => [each, each]);

/** The rows under each name of `by`, the largest first. */
const ranked = (rows, by, measure) =>
  [...Map.groupBy(rows, (row) => row[by])]
    .map(([name, own]) => ({ name, rows: own, total: sum(own, measure) }))
    .sort((a, b) => b.total - a.total);

/** A column for each day up to today, or for each week of a long period. */
function columnsOf(rows, first, today, measure, colourOf) {
  const step = today - first < DAILY_UP_TO ? 1 : 7;
  const byColumn = Map.groupBy(rows.filter((row) => row.day), (row) => Math.floor((today - dayNumber(row.day)) / step));
  return Array.from({ length: Math.floor((today - first) / step) + 1 }, (_, back) => {
    const [own, last] = [byColumn.get(back) ?? [], today - back * step];
    const start = dateOf(last - step + 1);
    const parts = [...Map.groupBy(own, colourOf)]
      .map(([colour, some]) => ({ colour, amount: sum(some, measure) }))
      .filter((part) => part.amount)
      .sort((a, b) => a.colour.localeCompare(b.colour));
    const title = step > 1 ? `${start} to ${dateOf(last)}` : start;
    return { id: `${last} ${step}`, start, title, rows: own, total: sum(own, measure), parts };
  }).reverse();
}

/** `name` is a key to start with. */
export function Usage({ name = "" }) {
  const [view, setView] = useState({ since: "30", unit: "tokens", by: name ? "model" : "key", key: name, model: "" });
  const since = useRef();
  since.current = view.since;
  const query = () => since.current && { seconds: ((since.current - 1) * DAY_MS) / 1000 };
  const { value, error, refresh } = usePolled(() => admin("GET", ["usage"], { query: query() }), EVERY_MS);
  useEffect(() => void (value && refresh()), [view.since]);

  const choice = (field, label, options) =>
    html`<label>
      ${label}
      <select name=${field} value=${view[field]} onInput=${({ target }) => setView({ ...view, [field]: target.value })}>
        ${options.map(([each, words]) => html`<option key=${each} value=${each}>${words}</option>`)}
      </select>
    </label>`;
  const names = (field) => [
    ["", "all"],
    ...same([...new Set([view[field], ...(value?.usage ?? []).map((row) => row[field])])].filter(Boolean).sort()),
  ];
  return html`<${Dialog} title="Usage" kind="usage">
    <div class="toolbar">
      ${choice("since", "Period", PERIODS)}
      ${choice("unit", "Count", same(Object.keys(MEASURES)))}
      ${choice("by", "Split by", same(["key", "model"]))}
      ${choice("key", "Key", names("key"))}
      ${choice("model", "Model", names("model"))}
    </div>
    <${Failure} error=${error} />
    ${value ? html`<${Report} reply=${value} view=${view} />` : !error && html`<p class="faint">Counting…</p>`}
  <//>`;
}

function summary({ since, usage }, { unit, by, key, model }, now) {
  const rows = usage.filter((row) => (!key || row.key === key) && (!model || row.model === model));
  const days = [...new Set(rows.map((row) => row.day).filter(Boolean))].map(dayNumber);
  const today = Math.max(now, ...days);
  const first = since ? dayNumber(since) : Math.min(today - 6, ...days);
  const largest = ranked(rows, by, MEASURES[unit]).slice(0, COLOURED);
  const colours = new Map(largest.map((each, index) => [each.name, `colour-${index}`]));
  const colourOf = (row) => colours.get(row[by]) ?? "other";
  return { rows, colourOf, columns: columnsOf(rows, first, today, MEASURES[unit], colourOf) };
}

function Report({ reply, view }) {
  const now = dayNumber(usePage().status.time);
  const [chosen, choose] = useState(null);
  const { rows, columns, colourOf } = useMemo(() => summary(reply, view, now), [reply, view, now]);
  const column = columns.find((each) => each.id === chosen);
  const counted = column?.rows ?? rows;
  const groups = useMemo(() => ranked(counted, view.by, MEASURES[view.unit]), [counted]);
  if (!rows.length) return html`<p class="nothing">No requests in this period.</p>`;

  const cells = (some) => Object.values(COLUMNS).map((pick) => html`<td class="number">${number(sum(some, pick))}</td>`);
  return html`<${UsageChart} columns=${columns} unit=${view.unit} chosen=${chosen} choose=${choose} />
    <h3>
      ${column?.title ?? "The whole period"}
      ${column ? html`<button onClick=${() => choose(null)}>Whole period</button>` : html`<small>Days are in UTC. Choose one for its figures</small>`}
    </h3>
    <div class="scrolls" tabindex="0" role="group" aria-label="Totals">
      <table class="usage-totals">
        <thead>
          <tr>
            <th>${view.by === "key" ? "Key" : "Model"}</th>
            ${Object.keys(COLUMNS).map((each) => html`<th class="number">${each}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${groups.map(
            ({ name, rows: own }) =>
              html`<tr key=${name}>
                <th scope="row"><span class="swatch ${colourOf(own[0])}">${name ?? "(not recorded)"}</span></th>
                ${cells(own)}
              </tr>`,
          )}
        </tbody>
        <tfoot><tr><th scope="row">Total</th>${cells(counted)}</tr></tfoot>
      </table>
    </div>
    ${counted.some((row) => !row.day) && html`<small>The totals include use from before the days that are kept.</small>`}`;
}

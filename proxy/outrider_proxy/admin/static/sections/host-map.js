// Many hosts at a glance: a tile for each, with a memory bar for each of its GPUs.

import { statesOf } from "../lib/fleet.js";
import { count, toneOf } from "../lib/format.js";
import { html, usePage, useState } from "../lib/view.js";
import { MemoryBar } from "./gpu.js";

/** The map is one stop for the Tab key, and the arrow keys move within it. */
export function HostMap({ hosts }) {
  const { open } = usePage();
  const [visited, setVisited] = useState(null);
  const current = hosts.find((host) => host.name === visited) ?? hosts[0];
  return html`<div class="panel map" role="toolbar" aria-label="All hosts" onKeyDown=${move}>
    ${hosts.map((host) => {
      const states = [...statesOf(host), ...host.devices.map((each) => each.state)];
      const odd = states.find((each) => each !== "healthy");
      const label = `${host.name}: ${odd ?? "healthy"}${host.drain && odd !== host.drain ? ", drained" : ""}, ${count(host.devices.length, "GPU")}`;
      return html`<button
        key=${host.name}
        class="tile ${odd ? `amiss ${toneOf(odd)}` : ""}"
        tabindex=${host === current ? 0 : -1}
        title=${label}
        aria-label=${label}
        onFocus=${() => setVisited(host.name)}
        onClick=${() => open("HostDetails", host.name)}
      >
        <span class="name">${host.name}</span>
        ${odd
          ? html`<span class="word">${odd}</span>`
          : html`<span class="bars">
              ${host.devices.map((gpu) => html`<${MemoryBar} key=${gpu.id} gpu=${gpu} />`)}
            </span>`}
      </button>`;
    })}
  </div>`;
}

function move(event) {
  const tiles = [...event.currentTarget.children];
  const columns = tiles.filter((tile) => tile.offsetTop === tiles[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (!step) return;
  event.preventDefault();
  tiles[tiles.indexOf(event.target) + step]?.focus();
}

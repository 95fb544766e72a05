// An answer's speed: its tokens a pass, and its times.

import { element } from "./dom.js";

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`);

// `delays` are milliseconds, by the words that follow them, as in { "to the first word": 120 }.
export function figures(delays, stats) {
  const figure = (value, words) => element("li", {}, element("b", {}, value), ` ${words}`);
  const items = Object.entries(delays).map(([words, ms]) => figure(duration(ms), words));
  if (stats?.passes) {
    const speed = figure((stats.tokens / stats.passes).toFixed(2), "tokens a pass");
    speed.title = `${stats.tokens} tokens in ${stats.passes} passes of the model. Without drafts, a pass gives one.`;
    items.unshift(Object.assign(speed, { className: "speed" }));
  }
  return element("ul", { className: "figures", "aria-label": "Speed" }, ...items);
}

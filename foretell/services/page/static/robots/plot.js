// One episode's actions, as a strip for each dimension.

import { $, element } from "../shared/dom.js";

const STEPS = 200; // Older ones leave by the left.
const LEAST_STEPS = 40;

const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);

function strip() {
  const svg = svgElement("svg");
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  svg.append(svgElement("path"), svgElement("path"));
  return element("li", {}, element("span"), svg, element("b"));
}

export class Plot {
  #actions = new Map(); // by step
  #grippers = [];
  #size = 0;

  // Where chunks overlap, the newer is shown.
  add({ step, actions, grippers }) {
    if (!actions.length) return;
    actions.forEach((action, index) => this.#actions.set(step + index, action));
    [this.#grippers, this.#size] = [grippers, actions[0].length];
    const last = step + actions.length;
    for (const old of this.#actions.keys()) if (old < last - STEPS || old >= last + STEPS) this.#actions.delete(old);
  }

  // `now` is the robot's step. The line breaks where this page has missed some chunks.
  draw(now) {
    const list = $("robot-plot");
    const steps = [...this.#actions.keys()].sort((a, b) => a - b);
    if (list.children.length !== this.#size) list.replaceChildren(...Array.from({ length: this.#size }, strip));
    const span = Math.max(steps.at(-1) - steps[0], LEAST_STEPS);
    const [done, planned] = [steps.filter((step) => step <= now), steps.filter((step) => step >= now)];
    [...list.children].forEach(({ children: [label, svg, latest] }, dimension) => {
      const value = (step) => this.#actions.get(step)[dimension];
      const [low, high] = [Math.min(...steps.map(value)), Math.max(...steps.map(value))];
      const point = (step) => `${(step - steps[0]) / span} ${high > low ? (high - value(step)) / (high - low) : 0.5}`;
      const line = (part) => part.map((step, index) => (part[index - 1] === step - 1 ? "L" : "M") + point(step)).join("");
      [done, planned].forEach((part, index) => svg.children[index].setAttribute("d", line(part)));
      label.textContent = this.#grippers.includes(dimension) ? "Gripper" : `Axis ${dimension + 1}`;
      latest.textContent = value(done.at(-1) ?? steps[0]).toFixed(2);
    });
  }
}

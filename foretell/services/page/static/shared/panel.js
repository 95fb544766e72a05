// What every section has: its model, how to start it, a status, an error and its figures.
//
// A section's markup is a <header> with an <h2>, and a `.body` that holds an empty `.feedback`. The body is shown
// while the server runs the section's application, or while the section has the class `has-content`. Until it
// runs, each <fieldset> in the body is disabled.

import { $, element, setText } from "./dom.js";
import { explain } from "./errors.js";
import { figures } from "./figures.js";

const identity = (model) => JSON.stringify({ ...model, created: null }); // A restart changes only `created`.

export class Panel {
  model; // Its entry in /v1/models, while the server runs it.
  onModel = () => {}; // Called with `model` whenever that changes.
  #controller;
  #name = element("span", { className: "model" });
  #command = element("code");
  #start = element("p", { className: "start", hidden: true }, "Not running. Start the server with ", this.#command);
  #status = element("p", { className: "status", role: "status" });
  #error = element("p", { className: "error", role: "alert" });
  #figures = figures({});

  constructor(application) {
    this.application = application;
    this.section = $(application);
    this.title = this.section.querySelector("h2").textContent;
    this.section.querySelector("header").append(this.#name, this.#start);
    this.section.querySelector(".feedback").append(this.#status, this.#figures, this.#error);
    this.#enable(false);
  }

  // `running` names all of the server's applications.
  offer(model, running) {
    setText(this.#name, [model?.final_model, model?.id].filter(Boolean).join(" + "));
    this.#start.hidden = Boolean(model);
    setText(this.#command, ["foretell serve", ...running, this.application].join(" "));
    if (identity(model) === identity(this.model)) return;
    this.model = model;
    this.#enable(Boolean(model));
    this.onModel(model);
  }

  #enable(running) {
    this.section.classList.toggle("running", running);
    for (const fieldset of this.section.querySelectorAll("fieldset")) fieldset.disabled = !running;
  }

  // What is happening now. It ends any error.
  say(text) {
    setText(this.#status, text);
    setText(this.#error, "");
  }

  // An Error, or a sentence. It takes the place of the status.
  fail(error) {
    setText(this.#status, "");
    setText(this.#error, typeof error === "string" ? error : explain(error, this.section));
  }

  measure(delays, stats) {
    const replaced = this.#figures;
    replaced.replaceWith((this.#figures = figures(delays, stats)));
  }

  // Runs `work` with a signal, after aborting the work before it and clearing its error.
  async run(work) {
    this.abort();
    this.#controller = new AbortController();
    this.say("");
    await this.attempt(() => work(this.#controller.signal));
  }

  // Runs `work` beside whatever else is running, and shows its error.
  async attempt(work) {
    try {
      await work();
    } catch (error) {
      if (error.name !== "AbortError") this.fail(error);
    }
  }

  abort() {
    this.#controller?.abort();
  }

  // Calls `take` with a file that is chosen in `input`, or dropped on the section.
  onFile(input, take) {
    const section = this.section;
    input.addEventListener("change", () => {
      if (input.files.length) take(input.files[0]);
      input.value = "";
    });
    section.addEventListener("dragover", () => section.classList.toggle("dropping", !input.matches(":disabled")));
    section.addEventListener("dragleave", () => section.classList.remove("dropping"));
    section.addEventListener("drop", ({ dataTransfer }) => {
      section.classList.remove("dropping");
      if (dataTransfer.files.length && !input.matches(":disabled")) take(dataTransfer.files[0]);
    });
  }
}

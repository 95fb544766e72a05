// What the three sections share.

export const $ = (id) => document.getElementById(id);

export function tell(element, text, failed = false) {
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("error", failed);
}

export class Panel {
  constructor(application) {
    this.application = application;
    this.section = $(application);
  }

  // `model` is undefined if the server does not run this application.
  offer(model) {
    const fieldset = this.section.querySelector("fieldset");
    if (!model) this.fail(`This pipeline is not running. \`foretell serve ${this.application}\` starts it.`);
    else if (fieldset.disabled) this.say("");
    fieldset.disabled = !model;
    this.section.querySelector(".model").textContent = model ?? "";
  }

  say(text) {
    tell(this.section.querySelector(".status"), text);
  }

  fail(text) {
    tell(this.section.querySelector(".status"), text.charAt(0).toUpperCase() + text.slice(1), true);
  }

  // `delays` are milliseconds by their names.
  measure(delays, stats) {
    const parts = Object.entries(delays).map(([name, delay]) => `${name} ${Math.round(delay)} ms`);
    if (stats?.passes) parts.push(`${(stats.tokens / stats.passes).toFixed(2)} tokens per pass`);
    this.section.querySelector(".figures").textContent = parts.join(" · ");
  }

  // Runs `work` with a signal, and aborts the work before it.
  async run(work) {
    this.abort();
    this.controller = new AbortController();
    try {
      await work(this.controller.signal);
    } catch (error) {
      if (error.name !== "AbortError") this.fail(error.message);
    }
  }

  abort() {
    this.controller?.abort();
  }

  onFile(input, take) {
    const section = this.section;
    input.addEventListener("change", () => {
      if (input.files.length) take(input.files[0]);
      input.value = "";
    });
    section.addEventListener("dragover", () => section.classList.add("dropping"));
    section.addEventListener("dragleave", () => section.classList.remove("dropping"));
    section.addEventListener("drop", ({ dataTransfer }) => {
      section.classList.remove("dropping");
      if (dataTransfer.files.length && !input.matches(":disabled")) take(dataTransfer.files[0]);
    });
  }
}

export async function openDevice(name, constraints) {
  if (!navigator.mediaDevices) throw new Error(`The browser offers the ${name} only over HTTPS or on localhost.`);
  try {
    return await navigator.mediaDevices.getUserMedia(constraints);
  } catch (error) {
    const causes = {
      NotAllowedError: `The ${name} is denied. Allow it in the browser's settings for this site.`,
      NotFoundError: `There is no ${name}.`,
    };
    throw new Error(causes[error.name] ?? `The ${name} cannot be opened: ${error.message}`);
  }
}

export function closeDevice(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}

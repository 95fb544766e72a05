// Small helpers. Text reaches the page only as text nodes, and never as markup.

export const $ = (id) => document.getElementById(id);

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A property with a dash in its name is set as an attribute. A child that is a string becomes text.
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) made.setAttribute(name, value);
    else made[name] = value;
  }
  made.append(...children);
  return made;
}

// A screen reader reads a live region again at each write, so the same text is not written twice.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

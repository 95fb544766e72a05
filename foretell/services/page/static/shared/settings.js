// Small values that outlive a reload. They are still held in memory if the browser's storage is full or blocked.

// Each tab has its own value. With `shared`, a new tab starts with the last one that any tab set.
export function setting(name, { shared = true } = {}) {
  const stores = () => (shared ? [sessionStorage, localStorage] : [sessionStorage]);
  const attempt = (action) => {
    try {
      return action();
    } catch {
      return null;
    }
  };
  let value = attempt(() => stores().map((store) => store.getItem(name)).find((kept) => kept !== null)) ?? null;
  return {
    get: () => value,
    set(text) {
      value = text;
      attempt(() => stores().forEach((store) => store.setItem(name, text)));
    },
  };
}

// Gives a control its last value, and keeps each new one. Call it once a list has its options.
export function remember(control) {
  const kept = setting(control.id);
  const offered = !control.options || [...control.options].some((option) => option.value === kept.get());
  if (kept.get() !== null && offered) control.value = kept.get();
  for (const kind of ["input", "change"]) control.addEventListener(kind, () => kept.set(control.value));
}

// The browser's databases, and the locks that keep two tabs from writing to the same record.

const LOCK_MS = 1000; // After a reload, the page before takes a moment to let go.

// Ids are in order of time.
export const newId = () => `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))[0]}`;

export const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// `keys` has each store's key. Returns `transact(mode, work)`, which calls `work` with the stores, in one
// transaction, and resolves to its result once that is committed.
export function database(name, keys) {
  const names = Object.keys(keys);
  let opened;
  const connect = () => {
    const request = indexedDB.open(name);
    request.onupgradeneeded = () => {
      for (const store of names) request.result.createObjectStore(store, { keyPath: keys[store] });
    };
    return result(request);
  };
  return async (mode, work) => {
    const transaction = (await (opened ??= connect())).transaction(names, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(names.map((store) => [store, transaction.objectStore(store)]));
    return (await Promise.all([committed, Promise.resolve(stores).then(work)]))[1];
  };
}

// Resolves to a function that releases the lock, or to null if another tab has it.
// A page on plain HTTP has no locks, and so is never refused.
export async function lock(id) {
  if (!navigator.locks) return () => {};
  return new Promise((resolve) => {
    const hold = () => new Promise((release) => resolve(release));
    navigator.locks.request(id, { signal: AbortSignal.timeout(LOCK_MS) }, hold).catch(() => resolve(null));
  });
}

// The ids that any tab has a lock on.
export const lockedIds = async () => (await navigator.locks?.query())?.held.map(({ name }) => name) ?? [];

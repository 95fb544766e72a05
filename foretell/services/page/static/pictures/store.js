// The tab's picture and conversation, in the browser's database.
//
// Each open tab has one record. That of a closed tab goes to the next new tab, or is deleted when any tab writes,
// so the browser never gathers conversations that the page cannot show. A page on plain HTTP has no locks to
// tell which tabs are open, so there a record counts as an open tab's for a day after it was written.

import { setting } from "../shared/settings.js";
import { database, lock, lockedIds, newId, result } from "../shared/storage.js";

const transact = database("foretell-pictures", { conversations: "id" });
const ownId = setting("conversation", { shared: false });

const DAY_MS = 24 * 3600_000;

const storedIds = () => transact("readonly", ({ conversations }) => result(conversations.getAllKeys()));

async function openIds() {
  if (navigator.locks) return lockedIds();
  const records = await transact("readonly", ({ conversations }) => result(conversations.getAll()));
  return records.filter(({ written }) => Date.now() - written < DAY_MS).map(({ id }) => id);
}

async function claim() {
  const [ids, open] = await Promise.all([storedIds(), openIds()]);
  const wanted = ownId.get() ?? ids.findLast((id) => !open.includes(id));
  const id = wanted && (await lock(wanted)) ? wanted : newId();
  if (id !== wanted) await lock(id);
  ownId.set(id);
  return id;
}

const claimed = claim().catch(() => null); // null if the browser allows no database
let writing = claimed;

// Resolves to what was last saved, if anything was.
export async function load() {
  const id = await claimed;
  return id && transact("readonly", ({ conversations }) => result(conversations.get(id)));
}

async function write(conversation) {
  const id = await claimed;
  if (!id && !conversation) return;
  const open = await openIds();
  await transact("readwrite", async ({ conversations }) => {
    for (const stored of await result(conversations.getAllKeys())) {
      if (stored === id || !open.includes(stored)) conversations.delete(stored);
    }
    if (conversation) conversations.put({ ...conversation, id, written: Date.now() });
  });
}

// Replaces the record, or with null deletes it. If there is no room, the old one goes too, and does not come back
// in the new one's place.
export function save(conversation) {
  const attempt = () => write(conversation).catch((error) => write(null).then(() => Promise.reject(error)));
  return (writing = writing.then(attempt, attempt));
}

// The tab's picture and conversation, in the browser's database.
//
// Each open tab has one record. That of a closed tab goes to the next new tab, or is deleted when any tab writes,
// so the browser never gathers conversations that the page cannot show.

import { setting } from "../shared/settings.js";
import { database, lock, lockedIds, newId, result } from "../shared/storage.js";

const transact = database("foretell-pictures", { conversations: "id" });
const ownId = setting("conversation", { shared: false });

const storedIds = () => transact("readonly", ({ conversations }) => result(conversations.getAllKeys()));

async function claim() {
  const [ids, locked] = await Promise.all([storedIds(), lockedIds()]);
  const wanted = ownId.get() ?? ids.findLast((id) => !locked.includes(id));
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
  const [id, locked] = await Promise.all([claimed, lockedIds()]);
  if (!id && !conversation) return;
  await transact("readwrite", async ({ conversations }) => {
    for (const stored of await result(conversations.getAllKeys())) {
      if (stored === id || !locked.includes(stored)) conversations.delete(stored);
    }
    if (conversation) conversations.put({ id, ...conversation });
  });
}

// Replaces the record, or with null deletes it. If there is no room, the old one goes too, and does not come back
// in the new one's place.
export function save(conversation) {
  const attempt = () => write(conversation).catch((error) => write(null).then(() => Promise.reject(error)));
  return (writing = writing.then(attempt, attempt));
}

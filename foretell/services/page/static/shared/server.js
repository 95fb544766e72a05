// HTTP calls to the server. They throw a ServerError, a LostError, or an AbortError if their caller stops them.

import { LostError, ServerError } from "./errors.js";
import { setting } from "./settings.js";

const ANSWER_MS = 6000; // The server waits 5 s for a model that is starting, and then says so.

export const apiKey = setting("key", { shared: false });

export const authorization = () => (apiKey.get() ? { Authorization: `Bearer ${apiKey.get()}` } : {});

export function lost(error) {
  throw error.name === "AbortError" ? error : new LostError();
}

// The error for a reply that is not a success. One with no error object comes from a proxy on the way.
export async function refusal(status, body) {
  const { error } = await new Response(body).json().catch(() => ({}));
  if (error?.message) return new ServerError(error);
  return status >= 502 ? new LostError() : new Error(`The server refused the request (HTTP ${status}).`);
}

export async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  const response = await fetch(path, { cache: "no-store", ...options, headers }).catch(lost);
  if (!response.ok) throw await refusal(response.status, response.body);
  return response;
}

// For what the server answers at once. A stalled connection counts as lost.
export async function getJson(path, signal) {
  const signals = [AbortSignal.timeout(ANSWER_MS), signal].filter(Boolean);
  return (await request(path, { signal: AbortSignal.any(signals) })).json().catch(lost);
}

// The server-sent events of a POST.
export async function* events(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) return;
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line !== "data: [DONE]")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error);
      yield event;
    }
  }
}

// Requests to the server, in the name of this tab.

const TIMEOUT_MS = 30_000;

export class Unreachable extends Error {}

export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-"); // randomUUID would need HTTPS

// Who this tab is, and the answers that it can undo, are kept over a reload. A duplicated tab starts with a copy of
// sessionStorage, so they are there only while no page is open.
const labeller = sessionStorage.labeller ?? randomId();
export const actions = JSON.parse(sessionStorage.actions ?? "[]");
addEventListener("pageshow", () => ["labeller", "actions"].forEach((name) => sessionStorage.removeItem(name)));
addEventListener("pagehide", () => Object.assign(sessionStorage, { labeller, actions: JSON.stringify(actions) }));

export async function call(action, options = {}) {
  const url = `api/${action}${location.search}`; // which carries the token
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Unreachable("The server does not answer. Is it running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function post(action, fields = {}) {
  const body = JSON.stringify({ labeller, ...fields });
  return (await call(action, { method: "POST", headers: { "Content-Type": "application/json" }, body })).json();
}

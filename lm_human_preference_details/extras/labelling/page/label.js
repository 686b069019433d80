// The page shows what the server last sent, and moves on only when the server says that an answer is on disk.

import { Unreachable, actions, call, post, randomId } from "./api.js";
import { moveInList, notePlaceInList, returnToPlaceInList, showAnswers } from "./list.js";
import { banner, describe, describeRestored, element, say, show, showProgress } from "./view.js";

const NOTICES = {
  taken: "Somebody else answered that item first, so their answer stands and yours was not saved.",
  outdated: "Somebody else has changed that answer since you opened it, so theirs stands and yours was not saved.",
  replaced: "Your answer had been saved, but somebody else has changed it since, and theirs stands.",
  changed: "That cannot be undone: somebody else has changed the answer since, and theirs stands.",
  unknown: "The server now has another file or store, so nothing was saved or undone.",
  too_late: "It is too late to change an answer: the last round is complete, and training takes it as it stands.",
  closed: "The finished run has closed its server. To see its answers again, give its folder to label.py.",
};
const KEYS = { t: "tie", c: "cant-tell", u: "undo", r: "retry", l: "open-list", escape: "back" };
const STEPS_IN_LIST = { ArrowDown: 1, ArrowUp: -1 };
const NUMBERS = [..."1234567890"];
const VIEWS = ["next", "answers", "review"]; // each is one step deeper in the browser's history
const POLL_MS = 1000;
const UNREAD_MS = 400; // nobody has read an item this soon, so a key or a click was meant for the one before

let shown = null; // the server's last reply
let request = null; // the one that is under way, or has failed
let unread = null; // the timer of an item that has only just appeared

// "busy", "failed", "ready" (for an answer), "list" or "done"
function setState(state) {
  clearTimeout(unread);
  document.body.dataset.state = state;
  element("failure").hidden = state !== "failed";
}

const isIn = (...states) => states.includes(document.body.dataset.state);

// ---- Asking the server

// A request that writes has `settle`, which is told whether it took effect. `pause`: its item may come as a surprise.
async function send(route, fields = {}, { settle, pause } = {}) {
  request = { route, fields, settle, pause };
  notePlaceInList();
  setState("busy");
  document.activeElement.blur(); // or Space and Enter would press the same button for the next item
  if (settle) say("saved", "Saving…");
  try {
    shown = await post(route, fields);
  } catch (error) {
    const isExpected = error instanceof Unreachable && shown?.state === "finished";
    if (!isExpected) return fail(`${settle ? "Not saved" : "Could not load"}: ${error.message}`);
    shown = { ...shown, item: null, answers: null, review: null, outcome: "closed" };
  }
  if (shown.outcome) await leaveList();
  request = null;
  show(shown);
  banner("notice", NOTICES[shown.outcome]);
  showUndo(settle?.(shown.outcome === "saved"));
  if (shown.answers) {
    showAnswers(shown.answers);
    returnToPlaceInList();
  }
  if (depth() !== (shown.review ? 2 : shown.answers ? 1 : 0)) loadView(); // Back was pressed in the meantime
  else if (pause && shown.item) unread = setTimeout(setState, UNREAD_MS, "ready");
  else setState(shown.item ? "ready" : shown.answers ? "list" : "done");
}

// The request may have arrived all the same, so the only way on is to repeat it, which the server counts once.
function fail(reason) {
  say("reason", reason);
  say("saved");
  setState("failed");
  scrollTo(0, 0);
}

function retry() {
  if (isIn("failed")) send(request.route, request.fields, request);
}

async function download() {
  try {
    const response = await call("export");
    const labels = await response.blob();
    if (!labels.size) return banner("notice", "There are no labels to export yet.");
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(labels), download: "labels.jsonl" }).click();
    const retired = Number(response.headers.get("Retired-Labels"));
    banner("notice", retired ? `Answers to items that have left the file, exported last: ${retired}.` : "");
  } catch (error) {
    banner("notice", `Could not export: ${error.message}`);
  }
}

// ---- Answering and undoing. The footer names this tab's last action, and Undo reverses that one or none.

const currentRun = () => new URLSearchParams(location.search).get("run");
const lastAction = () => (shown.final ? null : actions.findLast(({ run }) => run === currentRun()));
const nextToUndo = () => (lastAction() ? `Next to undo — ${lastAction().said}` : "");

function showUndo(text = nextToUndo()) {
  say("saved", text);
  element("undo").disabled = !lastAction() || depth() > 0;
}

function answer(choice) {
  if (!isIn("ready")) return;
  const { item, review } = shown;
  const verb = !review ? "Saved:" : review.choice === choice ? "Kept" : "Changed to";
  const action = { id: randomId(), run: currentRun(), key: item.key, said: `${verb} ${describe(item, choice)}` };
  const settle = (saved) => {
    if (shown.outcome === "replaced") return nextToUndo();
    if (!saved) return `Not saved. ${nextToUndo()}`;
    actions.push(action);
    return action.said;
  };
  send("answer", { key: item.key, choice, replaces: review?.choice, action: action.id }, { settle, pause: true });
}

function undo() {
  if (request) return;
  const action = lastAction();
  const settle = (undone) => {
    actions.splice(actions.indexOf(action), 1);
    if (!undone) return `Not undone. ${nextToUndo()}`;
    if (shown.restored) return `Undone. ${describeRestored(shown.restored)} ${nextToUndo()}`;
    return `Undone. ${nextToUndo()}`;
  };
  send("revert", { key: action.key, action: action.id }, { settle });
}

// ---- The list and an opened answer. Each is an entry in the browser's history, so every Back does the same.

const depth = () => history.state?.depth ?? 0;
const loadView = () => send(VIEWS[depth()], { key: history.state?.key });

function enter(entry) {
  if (request || entry.depth !== depth() + 1) return;
  history.pushState(entry, "");
  loadView();
}

function back() {
  if (!depth() || !isIn("ready", "list")) return;
  setState("busy");
  history.back();
}

// The reply to a write is the next item, wherever the write was made.
async function leaveList() {
  if (!depth()) return;
  history.go(-depth());
  await new Promise((resolve) => addEventListener("popstate", resolve, { once: true }));
}

function onHistory() {
  if (!request || (isIn("failed") && !request.settle)) loadView();
}

// ---- Keeping up with other tabs, and with training

// An item is never swapped for another under its reader's eyes: it only goes when none is left.
async function catchUp(progress) {
  const wasFinal = shown.final;
  showProgress(Object.assign(shown, progress));
  if (progress.answers) showAnswers(progress.answers);
  if (shown.final !== wasFinal) showUndo();
  if (isIn("done") && shown.left && !shown.final) await send("next", {}, { pause: true });
  else if (isIn("ready") && !shown.left && !shown.review) {
    await send("next", {}, { pause: true });
    banner("notice", "Somebody else answered that item first.");
  }
}

// A run serves its own page, so the server's end is the run's.
function lostTouch(error) {
  if (shown.state === "finished") return;
  if (shown.state && error instanceof Unreachable) showProgress(Object.assign(shown, { state: "stopped" }));
  banner("offline", isIn("failed") ? "" : error.message);
}

async function poll() {
  const before = shown;
  try {
    let progress = await post("progress");
    const isNews = progress.revision !== before.revision;
    if (isNews && before.answers) progress = await post("answers");
    if (isNews && before.review) progress.standing = (await post("review", { key: before.item.key })).review;
    banner("offline");
    if (shown !== before) return;
    if (!request) await catchUp(progress);
    else if (isIn("failed")) showProgress(Object.assign(shown, progress)); // the item stays, as it waits for Retry
  } catch (error) {
    lostTouch(error);
  }
}

async function keepPolling() {
  const sleep = () => new Promise((resolve) => setTimeout(resolve, POLL_MS));
  for (;;) {
    await (document.hidden && shown?.state ? call("pause").catch(sleep) : sleep()); // it must not miss a run's end
    if (shown) await poll();
  }
}

// ---- Mouse and keyboard

// The second half of a double click would land on something that nobody has read yet, and Shift extends a selection.
function onClick(id, action) {
  element(id).addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button && event.detail <= 1 && !event.shiftKey) action(button.value);
  });
}

// The mouse leaves no button in focus, so that Space goes on scrolling the page.
function onMouseUp() {
  document.activeElement.closest("button")?.blur();
}

// A key counts by its place where the layout gives it no Latin letter (Cyrillic), or no digit (French and Czech).
function keyName(event) {
  const { key, code } = event;
  const isUnmodified = !event.shiftKey && !event.getModifierState("AltGraph");
  if (code.startsWith("Digit") && isUnmodified && !NUMBERS.includes(key)) return code.replace("Digit", "");
  return (/^[ -~]+$/.test(key) ? key : code.replace("Key", "")).toLowerCase();
}

function buttonFor(name) {
  if (KEYS[name]) return element(KEYS[name]);
  const arrow = shown?.state ? { arrowleft: 0, arrowright: 1 }[name] : undefined;
  return element("picks").children[arrow ?? NUMBERS.indexOf(name)];
}

function onKey(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // it would click the focused button again
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (isIn("list") && event.key in STEPS_IN_LIST) {
    event.preventDefault();
    return moveInList(STEPS_IN_LIST[event.key]);
  }
  const button = buttonFor(keyName(event));
  if (!button) return;
  event.preventDefault(); // a French keyboard's 4 types ', which opens Firefox's search bar
  if (!event.repeat) button.click();
}

// The footer covers the bottom of the window, so the styles need its height to keep the text clear of it.
function onFooterResize([{ target }]) {
  document.documentElement.style.setProperty("--footer", `${target.offsetHeight}px`);
}

onClick("picks", (index) => answer(Number(index)));
onClick("tie", answer);
onClick("cant-tell", answer);
onClick("undo", undo);
onClick("open-list", () => (shown?.review ? back() : enter({ depth: 1 })));
onClick("answers", (key) => enter({ depth: 2, key }));
onClick("back", back);
onClick("retry", retry);
onClick("export", download);
document.addEventListener("mouseup", onMouseUp);
document.addEventListener("keydown", onKey);
addEventListener("popstate", onHistory);
new ResizeObserver(onFooterResize).observe(document.querySelector("footer"));
history.scrollRestoration = "manual"; // the browser would scroll before the list has loaded
loadView();
keepPolling();

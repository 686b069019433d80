// Draws what the server sent. Users' text is only ever set as text.

export const VERDICTS = { tie: "a tie", cant_tell: "can't tell" };
const RUN_STATES = { waiting: "Waiting for you", training: "Training", stopped: "Stopped", finished: "Finished" };
const WITH_NO_ITEM = {
  text: ["All done", "Every answer is saved. Export the labels to train a reward model on them."],
  training: ["Training", "The clips of the next round will appear here by themselves."],
  lastRound: ["Training to the end", "That was the last round: there is nothing more to answer."],
  stopped: ["The run has stopped", "Every answer is saved. To continue it, repeat its command with its --run-dir."],
  finished: ["The run has finished", "To see what the agent learned, open before.gif and after.gif in its folder."],
};

export const element = (id) => document.getElementById(id);

export function create(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Unicode's two marks for a run of text that has a direction of its own, such as Arabic within our English.
const ISOLATES = /[\u2068\u2069]/g;
const quoted = (text) => `“\u2068${text.replace(ISOLATES, "")}\u2069”`;

// Text that has not changed is left alone, or a screen reader would repeat it at every poll.
export function say(id, text = "") {
  const parts = text.split(ISOLATES);
  if (element(id).textContent === parts.join("")) return;
  element(id).replaceChildren(...parts.map((part, n) => (n % 2 ? create("bdi", "", part) : part)));
}

export function banner(id, text = "") {
  say(id, text);
  element(id).hidden = !text;
}

// ---- An item

// Line breaks and the spaces at a line's ends get spans for the styles to mark. The text itself is unchanged.
function showText(target, text) {
  target.replaceChildren();
  text.split(/(\n|^[ \t]+|(?<![ \t])[ \t]+$)/m).forEach((part, n) => {
    if (part) target.append(n % 2 ? create("span", part === "\n" ? "break" : "space", part) : part);
  });
  return target;
}

// The responses go on from a query's end, so that is the part in view.
function showQuery(text) {
  const query = showText(element("query"), text);
  query.scrollTop = query.scrollHeight;
  element("long-query").hidden = query.scrollTop === 0;
}

function pickButton(option, position) {
  const label = option.clip ? ["← Pick left", "Pick right →"][position] : `Pick ${position + 1}`;
  return Object.assign(create("button", "pick", label), { value: option.index });
}

// A card holds no button: no way of selecting text can be an answer, and no button can pass for the next card's.
function optionCard(option, position) {
  const card = Object.assign(create("div", "option"), { dir: "auto" }); // the number stands where the lines begin
  if (option.clip) card.append(Object.assign(create("img", "clip"), { src: option.clip, alt: `Clip ${position + 1}` }));
  else card.append(create("kbd", "", position + 1), showText(create("div", "text"), option.text));
  return card;
}

// As a reader counts them: an emoji may be several code points.
const characters = (text) => Array.from(new Intl.Segmenter().segment(text.trim()), ({ segment }) => segment);

export function describe(item, choice) {
  const position = item.options.findIndex((option) => option.index === choice);
  if (position < 0) return VERDICTS[choice] ?? "none";
  const { clip, text } = item.options[position];
  if (clip) return `the ${["left", "right"][position]} clip`;
  return `response ${position + 1}, ${quoted(characters(text).slice(0, 60).join(""))}`;
}

// As the list names it: by its number, which a retired item lacks, and its query's end.
export function describeRestored({ item, review }) {
  const name = review.number ? `Item ${review.number}` : "The item";
  const query = characters(item.query);
  const end = (query.length > 30 ? "…" : "") + query.slice(-30).join("");
  return `${name}, ${quoted(end)}, is back to ${describe(item, review.choice)}.`;
}

// `review` is the answer as it was opened, and `standing` is the same as the last poll has found it.
function describeOpened({ item, review, standing = review, final }) {
  const answer = describe(item, standing.choice);
  if (final) return `The saved answer (${answer}) is final: it is too late to change it.`;
  if (standing.choice === review.choice) return `The saved answer (${answer}) stands until you choose another.`;
  if (standing.choice === null) return "Somebody else has taken this answer back, so the item will be asked again.";
  return `Somebody else has changed this answer to ${answer}. To change it again, go back and open it anew.`;
}

function showChoices(reply) {
  const { item, review, standing = review, final } = reply;
  banner("reviewing", review ? describeOpened(reply) : "");
  for (const button of document.querySelectorAll(".pick, #tie, #cant-tell")) {
    button.disabled = !item || Boolean(final);
    button.classList.toggle("chosen", button.value === String(standing?.choice));
  }
  item?.options.forEach(({ index }, position) => {
    element("options").children[position].classList.toggle("chosen", index === standing?.choice);
  });
}

// ---- Progress

// The page's URL, which carries the token, for one run.
function urlOf(run) {
  const parameters = new URLSearchParams(location.search);
  parameters.set("run", run);
  return `?${parameters}`;
}

function showRuns(runs, current) {
  const labels = runs.map(({ name, left }) => (left ? `${name} (${left} waiting)` : name));
  if (element("runs").textContent === labels.join("")) return; // a link under the mouse or in focus stays
  history.replaceState(history.state, "", urlOf(current)); // an answer must go to the run that was shown
  const links = runs.map(({ name }, n) =>
    Object.assign(create("a", "", labels[n]), { href: urlOf(name), ariaCurrent: name === current ? "page" : null }),
  );
  element("runs").replaceChildren(...links);
}

function showRun({ name, runs, state, left, hint }) {
  document.body.classList.add("clips");
  document.title = element("title").textContent = "Which clip is better?";
  showRuns(runs, name);
  element("run-state").dataset.run = state;
  say("run-state", RUN_STATES[state === "training" && left ? "waiting" : state]);
  say("hint", hint);
}

// It stands in for the item when there is none. A run's end is also announced above the list or an opened answer.
function showDone({ item, answers, review, state, final }) {
  const [title, text] = WITH_NO_ITEM[state === "training" && final ? "lastRound" : (state ?? "text")];
  say("done-title", title);
  say("done-text", text);
  const visible = answers || review ? ["stopped", "finished"].includes(state) : !item;
  const isNews = visible && element("done").hidden;
  element("done").hidden = !visible;
  if (isNews) scrollTo(0, 0);
}

function showListTitle({ answers, final }) {
  const title = final ? "Answers: training has taken them all" : "Answers: pick one to change it";
  say("list-title", answers?.length ? title : "There are no answers yet");
}

// All that a poll can change, but for the rows of the list.
export function showProgress(reply) {
  const { name, answered, total, state } = reply; // only a training run has a state
  if (state) showRun(reply);
  say("name", name);
  say("count", `${answered} of ${total} answered`);
  Object.assign(element("bar"), { max: total || 1, value: answered });
  showDone(reply);
  showChoices(reply);
  showListTitle(reply);
}

// ---- The whole page: an item, the list, or neither

export function show(reply) {
  const { item, answers, review } = reply;
  const options = item?.options ?? [];
  element("item").hidden = !item;
  element("list").hidden = !answers;
  element("open-list").hidden = Boolean(answers || review);
  element("back").hidden = !element("open-list").hidden;
  if (item) document.documentElement.style.setProperty("--count", options.length);
  showQuery(item?.query ?? "");
  element("options").replaceChildren(...options.map(optionCard));
  element("picks").replaceChildren(...options.map(pickButton));
  showProgress(reply);
  scrollTo(0, 0);
}

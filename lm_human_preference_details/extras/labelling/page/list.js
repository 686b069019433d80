// The rows of the list of answers, and the reader's place among them.

import { VERDICTS, create, element } from "./view.js";

let place = { scroll: 0, focus: null };

// The server has cut the excerpts, and they wrap. Cutting one at an edge would depend on which way it reads.
function answerRow({ key, number, query, choice, text }) {
  const row = Object.assign(create("button", "row"), { value: key });
  const answer = create("bdi", text === null ? "verdict" : "", text ?? VERDICTS[choice] ?? "one clip won");
  row.append(create("span", "number", number ?? "–"), create("bdi", "", query), answer);
  return row;
}

// A row that is still listed stays the same element, so it keeps the focus, and the browser holds it still on screen.
export function showAnswers(answers) {
  const list = element("answers");
  const keys = new Set(answers.map(({ key }) => key));
  const rows = new Map(Array.from(list.children, (row) => [row.value, row]));
  for (const [key, row] of rows) {
    if (!keys.has(key)) row.remove();
  }
  let next = list.firstChild;
  for (const answer of answers) {
    const fresh = answerRow(answer);
    const row = rows.get(answer.key) ?? fresh;
    if (!row.isEqualNode(fresh)) row.replaceChildren(...fresh.children);
    if (row === next) next = row.nextSibling;
    else list.insertBefore(row, next);
  }
}

// To the next row (1) or the one before (-1). If no row has the focus, the first one on screen gets it.
export function moveInList(step) {
  const rows = Array.from(element("answers").children);
  const current = rows.indexOf(document.activeElement);
  const next = current < 0 ? rows.find((row) => row.getBoundingClientRect().top >= 0) : rows[current + step];
  next?.focus();
}

export function notePlaceInList() {
  if (!element("list").hidden) place = { scroll: scrollY, focus: document.activeElement.closest(".row") };
}

export function returnToPlaceInList() {
  scrollTo(0, place.scroll);
  place.focus?.focus();
}

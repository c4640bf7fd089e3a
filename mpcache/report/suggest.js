"use strict";
// The labelling page. Names are only ever set as text, and every change is stored at once.

const KEYS = [..."1234567890abcdefghijklmnopqrstuvwxyz"];
const COLUMNS = ["path", "label", "suggested", "picked"];
const data = JSON.parse(document.getElementById("data").textContent);
const cards = [...document.querySelectorAll(".card")];
const nameField = document.getElementById("name");
let work = { classes: data.classes, labels: data.rows.map(() => "") };
let current = 0;
let isAtRisk = false; // the browser has refused to store the labels, and they have not been saved since

function restore() {
  try {
    work = JSON.parse(localStorage.getItem(data.key)) ?? work;
  } catch {
    // Storage is off. `store` will find that out too.
  }
}

function store() {
  try {
    localStorage.setItem(data.key, JSON.stringify(work));
  } catch {
    isAtRisk = true;
  }
}

function drawClasses() {
  const buttons = work.classes.map((name, place) => {
    const key = document.createElement("kbd");
    const button = document.createElement("button");
    key.textContent = KEYS[place] ?? "";
    button.append(key, name);
    button.addEventListener("click", () => {
      button.blur(); // or Enter would press it again
      give(name);
    });
    return button;
  });
  document.getElementById("classes").replaceChildren(...buttons);
  document.getElementById("names").replaceChildren(...work.classes.map((name) => new Option("", name)));
}

function drawCards() {
  cards.forEach((card, place) => {
    const label = work.labels[card.dataset.row];
    card.querySelector("b").textContent = label;
    card.classList.toggle("done", label !== "");
    card.classList.toggle("current", place === current);
  });
  const done = work.labels.filter(Boolean).length;
  document.getElementById("count").textContent = `${done} of ${cards.length} labelled`;
}

function moveTo(place) {
  current = Math.max(0, Math.min(cards.length - 1, place));
  drawCards();
  cards[current].scrollIntoView({ block: "nearest" });
}

function give(label) {
  work.labels[cards[current].dataset.row] = label;
  store();
  moveTo(label ? current + 1 : current);
}

function cell(text) {
  const inert = /^\s*[=+\-@]/.test(text) ? `\u200b${text}` : text; // so that a spreadsheet runs no formula
  return `"${inert.replaceAll('"', '""')}"`;
}

function save() {
  const rows = data.rows.map((row, number) => ({ ...row, label: work.labels[number] }));
  const lines = [COLUMNS, ...rows.map((row) => COLUMNS.map((column) => row[column]))];
  const text = lines.map((line) => `${line.map(cell).join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
  isAtRisk = false;
}

function actionOf(key) {
  const suggested = data.suggested[cards[current].dataset.row];
  const named = work.classes[KEYS.indexOf(key.toLowerCase())];
  const actions = new Map([
    ["ArrowLeft", () => moveTo(current - 1)],
    ["ArrowRight", () => moveTo(current + 1)],
    ["Backspace", () => give("")],
    ["Enter", () => suggested && give(suggested)],
    ["/", () => nameField.focus()],
  ]);
  return named ? () => give(named) : actions.get(key);
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") nameField.blur();
  const isTaken = event.target === nameField || (event.key === "Enter" && event.target.tagName === "BUTTON");
  const action = isTaken || event.ctrlKey || event.metaKey || event.altKey ? null : actionOf(event.key);
  if (action) {
    event.preventDefault();
    action();
  }
});

document.getElementById("adding").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = nameField.value.trim();
  if (!typed) return;
  const known = work.classes.includes(typed)
    ? typed
    : work.classes.find((name) => name.toLowerCase() === typed.toLowerCase());
  if (!known) work.classes.push(typed);
  nameField.value = "";
  document.activeElement.blur();
  drawClasses();
  give(known ?? typed);
});

document.getElementById("save").addEventListener("click", (event) => {
  event.target.blur();
  save();
});

cards.forEach((card, place) => card.addEventListener("click", () => moveTo(place)));

addEventListener("beforeunload", (event) => {
  if (isAtRisk) event.preventDefault();
});

// The same page may be open in another tab.
addEventListener("storage", () => {
  restore();
  drawClasses();
  drawCards();
});

restore();
current = Math.max(0, cards.findIndex((card) => !work.labels[card.dataset.row]));
drawClasses();
drawCards();

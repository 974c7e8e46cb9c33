// Names reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const table = byId("layers");
const tableBody = table.tBodies[0];
const headers = [...table.tHead.rows[0].cells];
const menu = document.querySelector("#selection select");
const viewport = byId("graph") && viewportOf(byId("graph"));

// In the table's order. `alike` has the layers that are folded into the same box.
const layers = data.rows.map((each, index) => ({ ...each, index, row: tableBody.rows[index], box: null, alike: [] }));
const named = new Map(layers.map((layer) => [layer.name, layer]));
// From input to output.
const boxes = data.boxes
  .map(([id, names]) => ({ box: byId(id), held: names.map(([name]) => named.get(name)).filter(Boolean) }))
  .filter(({ held }) => held.length);
const turns = new Map(data.boxes.flatMap(([, names]) => names));
const isShown = (layer) => !layer.row.hidden;
const elementsOf = (some) => some.map(({ box }) => box);
const litBoxes = () => boxes.filter(({ held }) => held.some(isShown));

// ---- The page shows one state, which the address keeps.

let state = {};
let lastRun = null; // what made the last entry of the history
const selected = () => named.get(state.layer);

function show(next) {
  const before = state;
  state = next;
  if (state.sort !== before.sort) showOrder();
  if (state.search !== before.search) showMatches();
  if (state.layer !== before.layer) showSelection();
  // The whole table is one stop for Tab.
  tableBody.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  const stop = selected() && isShown(selected()) ? selected() : layers.find(isShown);
  stop?.row.setAttribute("tabindex", 0);
}

// Typing and arrow keys would flood the history, so an unbroken `run` of one kind is one entry.
function go(change, run = null) {
  const before = addressOf(state);
  show({ ...state, ...change });
  if (addressOf(state) === before) return;
  history[run && run === lastRun ? "replaceState" : "pushState"](null, "", addressOf(state));
  lastRun = run;
}

function addressOf({ layer, search, sort }) {
  const address = new URLSearchParams();
  if (layer !== null) address.set("layer", layer);
  if (search) address.set("search", search);
  if (sort) address.set("sort", sort);
  return `#${address}`;
}

function followAddress() {
  lastRun = null;
  const address = new URLSearchParams(location.hash.slice(1));
  show({ layer: address.get("layer"), search: address.get("search") ?? "", sort: Number(address.get("sort")) || 0 });
  if (selected()) find(selected());
}

// `sort` counts columns from 1, and is negative for a descending order.
function showOrder() {
  const [column, sign] = [Math.abs(state.sort) - 1, Math.sign(state.sort)];
  const direction = sign > 0 ? "ascending" : "descending";
  headers.forEach((header, index) => (header.ariaSort = index === column ? direction : null));
  const natural = new Intl.Collator(undefined, { numeric: true });
  const cells = new Map(layers.map((layer) => [layer, layer.row.cells[column]]));
  function compare(a, b) {
    if (!a) return 0;
    const [left, right] = [a.dataset.value, b.dataset.value];
    if (left === undefined) return sign * natural.compare(a.textContent, b.textContent);
    return !left - !right || sign * (left - right); // rows with no figure come last, either way
  }
  layers.sort((a, b) => compare(cells.get(a), cells.get(b)) || a.index - b.index);
  tableBody.replaceChildren();
  for (const { row } of layers) tableBody.append(row);
}

function showMatches() {
  const found = new Set(matching(layers, state.search));
  const narrowed = found.size < layers.length;
  for (const layer of layers) layer.row.hidden = !found.has(layer);
  for (const { box, held } of boxes) box.classList.toggle("faded", !held.some(isShown));
  table.tFoot.hidden = narrowed;
  byId("search").value = state.search;
  byId("count").textContent = [countOf("layer", false), countOf("product", true)].filter(Boolean).join(", ");
  if (selected()) findInTable(selected());
  if (narrowed && litBoxes().length) viewport.showBoxes(elementsOf(litBoxes()));
  else if (selected()) findInGraph(selected());
  else viewport?.showTop(elementsOf(boxes));
}

function countOf(noun, isProduct) {
  const all = layers.filter((layer) => layer.isProduct === isProduct);
  const found = all.filter(isShown).length;
  const share = found < all.length ? `${found} of ` : "";
  return all.length ? `${share}${all.length} ${noun}${all.length > 1 ? "s" : ""}` : "";
}

function showSelection() {
  const layer = selected();
  for (const each of document.querySelectorAll(".selected")) each.classList.remove("selected");
  byId("selection").hidden = !layer;
  if (!layer) return;
  layer.row.classList.add("selected");
  layer.box?.classList.add("selected");
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const entries = layer.details.flatMap(([label, text]) => [element("dt", label), element("dd", text)]);
  document.querySelector("#selection h2").textContent = layer.name;
  document.querySelector("#selection dl").replaceChildren(...entries);
  menu.replaceChildren(...layer.alike.map(({ name }) => new Option(name, name, false, name === layer.name)));
  menu.hidden = layer.alike.length < 2;
}

// ---- Selecting a layer

// A search that hides the layer is dropped, so that the graph and the table always agree.
function select(layer, run) {
  go({ layer: layer.name, search: isShown(layer) ? state.search : "" }, run);
}

function selectAndFind(layer, run) {
  select(layer, run);
  find(layer);
}

function find(layer) {
  findInTable(layer);
  findInGraph(layer);
}

function findInTable({ row }) {
  const scroller = byId("scroller");
  if (!row.hidden) scroller.scrollTop = row.offsetTop - scroller.clientHeight / 2;
}

function findInGraph({ box }) {
  if (box) viewport.showBoxes([box]);
}

// In a narrow window the details lie over the page, in the half that this element is not in.
function keepUncovered(element) {
  const { top, bottom } = element.getBoundingClientRect();
  byId("details").classList.toggle("on-top", top + bottom > innerHeight);
}

// Of a folded box's layers: the selected one, else a match of the search, in the same repeat if possible.
// A repeat runs to its end before the next starts, so its layer is the nearest to run in that box's direction.
function choiceAmong(held) {
  const current = selected();
  if (held.includes(current)) return current;
  const choices = held.some(isShown) ? held.filter(isShown) : held;
  if (!current?.box) return choices[0];
  const runsAfter = (a, b) => turns.get(a.name) > turns.get(b.name);
  if (runsAfter(held[0], current.alike[0])) return choices.find((each) => runsAfter(each, current)) ?? choices.at(-1);
  return choices.findLast((each) => runsAfter(current, each)) ?? choices[0];
}

// The item `step` places on, going round. With no current item, it is the first or the last.
function stepFrom(items, index, step) {
  return items.at(index < 0 ? Math.min(step, 0) : (index + step) % items.length);
}

// ---- The mouse and the keys

// Runs the action for a key. Every other key, and every shortcut, is left to the browser.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

function selectRow(layer, run) {
  select(layer, run);
  findInGraph(layer);
  keepUncovered(layer.row);
}

function moveFocus(step) {
  const shown = layers.filter(isShown);
  const index = shown.findIndex(({ row }) => row === document.activeElement) + step;
  const layer = shown[Math.max(0, Math.min(index, shown.length - 1))];
  layer.row.focus({ preventScroll: true });
  layer.row.scrollIntoView({ block: "nearest" });
  selectRow(layer, "rows");
}

for (const layer of layers) layer.row.onclick = () => selectRow(layer);
onKeys(tableBody, {
  Enter: ({ target }) => target.click(),
  " ": ({ target }) => target.click(),
  ArrowDown: () => moveFocus(1),
  ArrowUp: () => moveFocus(-1),
  PageDown: () => moveFocus(10),
  PageUp: () => moveFocus(-10),
  End: () => moveFocus(Infinity),
  Home: () => moveFocus(-Infinity),
});
// With no text marked, copying takes the row that has the focus.
document.addEventListener("copy", (event) => {
  const row = document.activeElement;
  if (row.parentNode !== tableBody || getSelection().toString()) return;
  event.clipboardData.setData("text/plain", [...row.cells].map((cell) => cell.textContent).join("\t"));
  event.preventDefault();
});
headers.forEach((header, index) => {
  header.onclick = () => go({ sort: state.sort === index + 1 ? -state.sort : index + 1 }, "sort");
});

byId("search").oninput = ({ target }) => go({ search: target.value }, "search");
byId("search").onblur = () => (lastRun = null);
onKeys(byId("search"), {
  Enter: ({ target, shiftKey }) => {
    const shown = layers.filter(isShown);
    if (shown.length) selectAndFind(stepFrom(shown, shown.indexOf(selected()), shiftKey ? -1 : 1));
    keepUncovered(target);
  },
});

for (const { box, held } of boxes) {
  for (const layer of held) Object.assign(layer, { box, alike: held });
  box.classList.add("layer");
  box.onclick = () => {
    const layer = choiceAmong(held);
    select(layer);
    findInTable(layer);
    keepUncovered(box);
  };
}
if (viewport) {
  const [STEP, FACTOR] = [80, 1.4];
  byId("zoom-in").onclick = () => viewport.zoom(FACTOR);
  byId("zoom-out").onclick = () => viewport.zoom(1 / FACTOR);
  byId("fit").onclick = viewport.showAll;
  onKeys(byId("graph"), {
    ArrowLeft: () => viewport.pan(-STEP, 0),
    ArrowRight: () => viewport.pan(STEP, 0),
    ArrowUp: () => viewport.pan(0, -STEP),
    ArrowDown: () => viewport.pan(0, STEP),
    "+": byId("zoom-in").onclick,
    "=": byId("zoom-in").onclick,
    "-": byId("zoom-out").onclick,
    0: viewport.showAll,
    Enter: ({ target, shiftKey }) => {
      const lit = litBoxes();
      if (!lit.length) return;
      const index = lit.findIndex(({ held }) => held.includes(selected()));
      const { held } = stepFrom(lit, index, shiftKey ? -1 : 1);
      selectAndFind(choiceAmong(held), "boxes");
      keepUncovered(target);
    },
  });
}

menu.onchange = () => selectAndFind(named.get(menu.value));
byId("close").onclick = () => go({ layer: null });
// In the search box, Escape clears the search instead.
addEventListener("keydown", ({ key, target }) => key === "Escape" && target !== byId("search") && go({ layer: null }));
watchMarks(byId("charts"), byId("tip"), (name) => {
  selectAndFind(named.get(name));
  byId("details").scrollIntoView({ block: "nearest" });
});
addEventListener("popstate", followAddress);
followAddress();

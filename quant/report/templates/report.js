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
const boxes = Object.entries(data.boxes)
  .map(([id, names]) => ({ box: byId(id), held: names.map((name) => named.get(name)).filter(Boolean) }))
  .filter(({ held }) => held.length);
const isShown = (layer) => !layer.row.hidden;
const litBoxes = () => boxes.filter(({ held }) => held.some(isShown));

// ---- The page shows one state, which the address keeps.

let state = {};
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

// Typing and arrow keys would flood the history, so they replace its last entry.
function go(change, { replace = false } = {}) {
  const before = addressOf(state);
  show({ ...state, ...change });
  if (addressOf(state) !== before) history[replace ? "replaceState" : "pushState"](null, "", addressOf(state));
}

function addressOf({ layer, search, sort }) {
  const address = new URLSearchParams();
  if (layer !== null) address.set("layer", layer);
  if (search) address.set("search", search);
  if (sort) address.set("sort", sort);
  return `#${address}`;
}

function followAddress() {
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
  const keyOf = ({ row }) => row.cells[column]?.dataset.value ?? row.cells[column]?.textContent;
  const keys = new Map(layers.map((layer) => [layer, keyOf(layer)]));
  layers.sort((a, b) => sign * natural.compare(keys.get(a), keys.get(b)) || a.index - b.index);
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
  if (narrowed && litBoxes().length) viewport.showBoxes(litBoxes().map(({ box }) => box));
  else if (selected()) findInGraph(selected());
  else viewport?.showTop();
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
function select(layer, options) {
  go({ layer: layer.name, search: isShown(layer) ? state.search : "" }, options);
}

function selectAndFind(layer, options) {
  select(layer, options);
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
function choiceAmong(held) {
  const current = selected();
  if (held.includes(current)) return current;
  const sameRepeat = current?.alike.length === held.length ? held[current.alike.indexOf(current)] : held[0];
  return isShown(sameRepeat) ? sameRepeat : (held.find(isShown) ?? sameRepeat);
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

function selectRow(layer, options) {
  select(layer, options);
  findInGraph(layer);
  keepUncovered(layer.row);
}

function moveFocus(step) {
  const shown = layers.filter(isShown);
  const index = shown.findIndex(({ row }) => row === document.activeElement) + step;
  const layer = shown[Math.max(0, Math.min(index, shown.length - 1))];
  layer.row.focus({ preventScroll: true });
  layer.row.scrollIntoView({ block: "nearest" });
  selectRow(layer, { replace: true });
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
  header.onclick = () => go({ sort: state.sort === index + 1 ? -state.sort : index + 1 }, { replace: true });
});

// A new search is one step of the history, however many keys it takes.
byId("search").oninput = ({ target }) => go({ search: target.value }, { replace: state.search !== "" });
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
      const index = lit.findIndex(({ held }) => held.includes(selected()));
      if (lit.length) selectAndFind(choiceAmong(stepFrom(lit, index, shiftKey ? -1 : 1).held), { replace: true });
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

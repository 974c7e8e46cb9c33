"use strict";
// Names reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const body = document.querySelector("#layers tbody");
const layers = new Map(
  data.names.map((name, index) => {
    const row = body.rows[index];
    const details = data.details[index];
    const { Decision, Reason } = Object.fromEntries(details);
    const cells = [...row.cells].slice(1, 5).map((cell) => cell.textContent);
    const words = [...cells, Decision, Reason].join(" ").toLowerCase();
    return [name, { name, row, details, words, box: null, alike: [] }];
  }),
);
const boxes = Object.entries(data.boxes)
  .map(([id, names]) => ({ box: byId(id), held: names.map((name) => layers.get(name)).filter(Boolean) }))
  .filter(({ held }) => held.length);
const graph = byId("graph") && panAndZoom(byId("graph"));

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function select(layer) {
  for (const each of document.querySelectorAll(".selected")) each.classList.remove("selected");
  layer.row.classList.add("selected");
  layer.box?.classList.add("selected");
  const list = element("dl");
  for (const [label, text] of layer.details) list.append(element("dt", label), element("dd", text));
  const title = element("h2", layer.name);
  if (layer.alike.length > 1) title.append(" ", chooser(layer));
  byId("details").replaceChildren(title, list);
}

// A folded box stands for several layers.
function chooser(layer) {
  const menu = element("select");
  menu.ariaLabel = "The layers in this box";
  menu.append(...layer.alike.map((each, index) => element("option", `${index + 1} of ${layer.alike.length} in this box`)));
  menu.selectedIndex = layer.alike.indexOf(layer);
  menu.onchange = () => {
    selectInTable(layer.alike[menu.selectedIndex]);
    byId("details").querySelector("select").focus();
  };
  return menu;
}

function selectInTable(layer) {
  select(layer);
  const scroller = byId("scroller");
  if (!layer.row.hidden) scroller.scrollTop = layer.row.offsetTop - scroller.clientHeight / 2;
}

for (const { box, held } of boxes) {
  box.classList.add("layer");
  box.onclick = () => selectInTable(held[0]);
  for (const layer of held) Object.assign(layer, { box, alike: held });
}

for (const layer of layers.values()) {
  layer.row.onclick = () => {
    select(layer);
    if (layer.box) graph.reveal(layer.box);
  };
  layer.row.onkeydown = (event) => event.key === "Enter" && layer.row.click();
}

function search() {
  const wanted = byId("search").value.toLowerCase().split(/\s+/);
  let found = 0;
  for (const { row, words } of layers.values()) {
    row.hidden = !wanted.every((word) => words.includes(word));
    found += !row.hidden;
  }
  for (const { box, held } of boxes) box.classList.toggle("faded", held.every(({ row }) => row.hidden));
  byId("count").textContent = `${found} of ${layers.size}`;
}
byId("search").oninput = search;
search();

const headers = [...document.querySelectorAll("#layers th")];
const natural = new Intl.Collator(undefined, { numeric: true });
headers.forEach((header, column) => {
  header.onclick = () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const keyed = [...layers.values()].map(({ row }) => {
      const cell = row.cells[column];
      return { row, key: cell.dataset.value ?? cell.textContent };
    });
    keyed.sort((a, b) => sign * natural.compare(a.key, b.key));
    body.replaceChildren();
    for (const { row } of keyed) body.append(row);
  };
});

function panAndZoom(frame) {
  const svg = frame.querySelector("svg");
  const { width, height } = svg.viewBox.baseVal;
  const readable = 1.3;
  // The point of the picture that is in the middle of the frame, and pixels per point.
  const view = { x: width / 2, y: 0, scale: Math.min(readable, frame.clientWidth / width) };
  view.y = Math.min(height, frame.clientHeight / view.scale) / 2;
  const whole = () => Math.min(readable, frame.clientWidth / width, frame.clientHeight / height);

  function show(change = {}) {
    Object.assign(view, change);
    const [across, down] = [frame.clientWidth / view.scale, frame.clientHeight / view.scale];
    svg.setAttribute("viewBox", [view.x - across / 2, view.y - down / 2, across, down].join(" "));
  }

  function pointAt(x, y) {
    return new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());
  }

  function zoom(factor, fixed = view) {
    const scale = Math.max(whole() / 2, Math.min(6, view.scale * factor));
    const kept = view.scale / scale;
    show({ scale, x: fixed.x + (view.x - fixed.x) * kept, y: fixed.y + (view.y - fixed.y) * kept });
  }

  frame.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), pointAt(event.clientX, event.clientY));
    },
    { passive: false },
  );
  let grip = null;
  frame.onpointerdown = (event) => (grip = { left: event.clientX, top: event.clientY, x: view.x, y: view.y });
  frame.onpointerup = frame.onpointercancel = () => (grip = null);
  frame.onpointermove = (event) => {
    if (!grip || !event.buttons) return;
    const [across, down] = [event.clientX - grip.left, event.clientY - grip.top];
    // Capturing the pointer also keeps the end of a drag from counting as a click on a box.
    if (Math.hypot(across, down) > 3) frame.setPointerCapture(event.pointerId);
    show({ x: grip.x - across / view.scale, y: grip.y - down / view.scale });
  };
  byId("zoom-in").onclick = () => zoom(1.4);
  byId("zoom-out").onclick = () => zoom(1 / 1.4);
  byId("fit").onclick = () => show({ x: width / 2, y: height / 2, scale: whole() });
  new ResizeObserver(() => show()).observe(frame);
  show();

  return {
    reveal(box) {
      const place = box.getBoundingClientRect();
      const { x, y } = pointAt(place.x + place.width / 2, place.y + place.height / 2);
      const scale = Math.max(view.scale, 1);
      show({ x: width * scale < frame.clientWidth + 1 ? width / 2 : x, y, scale });
    },
  };
}

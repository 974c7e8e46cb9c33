// Pans and zooms the SVG in a frame.
function viewportOf(frame) {
  const [LEGIBLE, READABLE, CLOSEST, MARGIN] = [0.85, 1.3, 6, 24]; // three scales, and points to leave around what is shown
  const svg = frame.querySelector("svg");
  const { width, height } = svg.viewBox.baseVal;
  const scaleFor = (across, down) => Math.min(READABLE, frame.clientWidth / across, frame.clientHeight / down);
  // The point of the picture that is in the middle of the frame, and pixels per point.
  const view = { x: 0, y: 0, scale: 1 };

  function look(change = {}) {
    Object.assign(view, change);
    const [across, down] = [frame.clientWidth / view.scale, frame.clientHeight / view.scale];
    svg.setAttribute("viewBox", [view.x - across / 2, view.y - down / 2, across, down].join(" "));
  }

  function pointAt(x, y) {
    return new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());
  }

  function cornersOf(box) {
    const { left, top, right, bottom } = box.getBoundingClientRect();
    return [pointAt(left, top), pointAt(right, bottom)];
  }

  // Around as many of the boxes, from the first on, as fit while their names are legible.
  function areaOf(boxes) {
    let [corners, area] = [[], null];
    for (const box of boxes) {
      corners = [...corners, ...cornersOf(box)];
      const [xs, ys] = [corners.map(({ x }) => x), corners.map(({ y }) => y)];
      const [left, right, top, bottom] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
      const scale = scaleFor(right - left + 2 * MARGIN, bottom - top + 2 * MARGIN);
      if (area && scale < LEGIBLE) break;
      area = { x: (left + right) / 2, y: (top + bottom) / 2, scale };
    }
    return area;
  }

  function middleFor(area, scale) {
    return area && frame.clientWidth / width < scale ? area.x : width / 2;
  }

  function showTop(boxes) {
    const scale = Math.max(LEGIBLE, Math.min(READABLE, frame.clientWidth / width));
    look({ x: middleFor(areaOf(boxes), scale), y: Math.min(height, frame.clientHeight / scale) / 2, scale });
  }

  function showAll() {
    look({ x: width / 2, y: height / 2, scale: scaleFor(width, height) });
  }

  function showBoxes(boxes) {
    const area = areaOf(boxes);
    const scale = Math.min(1, area.scale);
    look({ x: middleFor(area, scale), y: area.y, scale });
  }

  function pan(across, down) {
    look({ x: view.x + across / view.scale, y: view.y + down / view.scale });
  }

  function zoom(factor, fixed = view) {
    const scale = Math.max(scaleFor(width, height) / 2, Math.min(CLOSEST, view.scale * factor));
    const kept = view.scale / scale;
    look({ scale, x: fixed.x + (view.x - fixed.x) * kept, y: fixed.y + (view.y - fixed.y) * kept });
  }

  frame.onwheel = (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), pointAt(event.clientX, event.clientY));
  };
  let grip = null;
  frame.onpointerdown = (event) => {
    grip = { left: event.clientX, top: event.clientY, x: view.x, y: view.y };
  };
  frame.onpointerup = frame.onpointercancel = () => (grip = null);
  frame.onpointermove = (event) => {
    if (!grip || !event.buttons) return;
    const [across, down] = [event.clientX - grip.left, event.clientY - grip.top];
    // Capturing the pointer also keeps the end of a drag from counting as a click on a box.
    if (Math.hypot(across, down) > 3) frame.setPointerCapture(event.pointerId);
    look({ x: grip.x - across / view.scale, y: grip.y - down / view.scale });
  };
  new ResizeObserver(() => look()).observe(frame);
  return { showTop, showAll, showBoxes, pan, zoom };
}

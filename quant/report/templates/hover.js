// Names the bar, point or cell under the pointer, and passes on a click on one that stands for a layer.
function watchMarks(charts, tip, onLayer) {
  const REACH = 12; // pixels, as a large model's bars are too thin to hit

  function markAt({ target, clientX: x, clientY: y }) {
    let nearest = target.closest("[data-tip]");
    let least = nearest ? 0 : REACH;
    for (const mark of target.closest("svg")?.querySelectorAll("[data-tip]") ?? []) {
      const { left, right, top, bottom } = mark.getBoundingClientRect();
      const distance = Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0));
      if (distance < least) [nearest, least] = [mark, distance];
    }
    return nearest;
  }

  charts.onpointermove = (event) => {
    const mark = markAt(event);
    tip.hidden = !mark;
    charts.classList.toggle("on-layer", mark?.dataset.layer !== undefined);
    if (!mark) return;
    tip.textContent = mark.dataset.tip;
    tip.style.left = `${Math.min(event.clientX + REACH, document.documentElement.clientWidth - tip.offsetWidth)}px`;
    tip.style.top = `${Math.max(0, event.clientY - REACH - tip.offsetHeight)}px`;
  };
  charts.onpointerleave = onscroll = () => (tip.hidden = true);
  charts.onclick = (event) => {
    const name = markAt(event)?.dataset.layer;
    if (name !== undefined) onLayer(name);
  };
}

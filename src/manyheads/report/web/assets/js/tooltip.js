// One tooltip for the whole page.

const tooltip = byId("tooltip");

function showTooltip({ clientX, clientY, pointerType }, ...content) {
  if (pointerType === "touch") return;
  fill(tooltip, content).hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const left = clamp(clientX + 14, 8, document.documentElement.clientWidth - width - 8);
  const top = clientY + height + 26 < innerHeight ? clientY + 18 : clientY - height - 10;
  tooltip.style.translate = `${left}px ${top}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
}

/** The attributes that give an element a tooltip. `content` is called only when it is needed. */
const hinted = (content) => ({
  onpointermove: (event) => showTooltip(event, content()),
  onpointerleave: hideTooltip,
  onpointerdown: hideTooltip,
});

// Draws the open boxes. Names are the user's, so they are only ever set as textContent.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { root, leaves } = buildTree(data);
const view = { selected: null, zoom: 1, query: "", matches: [], next: 0 };
const LABEL_CHARACTERS = 23;
const LINES_PER_BLOCK = 200;
const HELP =
  "Click a box to open or close it. Boxes are grouped by pass, module and source line, and a " +
  "green one is a single kernel, into which the ops inside it are fused. The red bar is a box's " +
  "share of the time. A dashed edge leads back to a box that has more to do later. " +
  "Views and constants are left out.";

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function quantity(amount, unit) {
  const prefixes = ["n", "µ", "m", "", "k", "M", "G", "T"];
  const power = amount ? Math.max(-3, Math.min(4, Math.floor(Math.log10(amount) / 3))) : 0;
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${prefixes[power + 3]}${unit}`;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const cut = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const shareOf = (box) => (root.seconds ? box.seconds / root.seconds : 0);

function caption(box) {
  if (box.op) return box.op.type;
  const holdsKernels = box.kernels && !box.children[0].op;
  const size = holdsKernels ? counted(box.kernels, "kernel") : counted(box.count, "op");
  return box.seconds ? `${size}, ${quantity(box.seconds, "s")}` : size;
}

function draw() {
  layOut(root);
  byId("canvas").replaceChildren();
  const svg = add(byId("canvas"), "svg", {
    viewBox: `0 0 ${root.width} ${root.height}`,
    width: root.width * view.zoom,
    height: root.height * view.zoom,
  });
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, orient: "auto" };
  const size = { markerUnits: "userSpaceOnUse", markerWidth: 7, markerHeight: 7 };
  add(add(svg, "marker", { ...arrow, ...size }), "path", { d: "M0 0L8 4L0 8z" });
  drawInside(svg, root);
  showDetails(view.selected);
}

function drawInside(element, box) {
  for (const to of box.children) to.edges.forEach((from) => drawEdge(element, from, to));
  for (const child of box.children) drawBox(element, child);
}

function drawEdge(element, from, to) {
  const [x1, y1] = [from.x + from.width / 2, from.y + from.height];
  const [x2, y2] = [to.x + to.width / 2, to.y];
  const isBack = y2 < y1;
  const kinds = [isBack && "back", [from, to].includes(view.selected) && "selected"];
  let d = `M${x1} ${y1}C${x1} ${y1 + 18} ${x2} ${y2 - 18} ${x2} ${y2}`;
  // An edge that skips rows would hide behind them, so it goes around their side.
  if (isBack || to.row > from.row + 1) {
    const [low, high] = [Math.min(from.row, to.row), Math.max(from.row, to.row)];
    const passed = to.parent.children.filter((box) => low <= box.row && box.row <= high);
    const lane = 5 + Math.min(high - low, 7);
    const side = isBack
      ? Math.min(...passed.map((box) => box.x)) - lane
      : Math.max(...passed.map((box) => box.x + box.width)) + lane;
    d = `M${x1} ${y1}Q${x1} ${y1 + 9} ${(x1 + side) / 2} ${y1 + 9}H${side}V${y2 - 13}`;
    d += `H${(x2 + side) / 2}Q${x2} ${y2 - 13} ${x2} ${y2}`;
    kinds.push("long");
  }
  add(element, "path", { d, class: ["edge", ...kinds].filter(Boolean).join(" ") });
}

function drawBox(parent, box) {
  const states = [box.kind, box.open && "open", box === view.selected && "selected"];
  const element = (box.element = add(parent, "g", {
    class: ["box", ...states].filter(Boolean).join(" "),
    transform: `translate(${box.x} ${box.y})`,
    tabindex: 0,
    role: "button",
    "aria-label": box.label,
    ...(box.op ? {} : { "aria-expanded": box.open }),
  }));
  const activate = (event) => {
    if (event.type === "keydown" && event.key !== "Enter") return;
    event.stopPropagation();
    toggle(box);
  };
  element.onclick = element.onkeydown = activate;
  const frame = add(element, "rect", { width: box.width, height: box.height, rx: box.op ? 14 : 5 });
  add(frame, "title", {}, box.label);
  const mark = box.op ? "" : box.open ? "▾ " : "▸ ";
  if (box.open) {
    const title = `${mark}${box.label}  (${caption(box)})`;
    add(element, "text", { x: 10, y: 18 }, cut(title, Math.floor(box.width / 7.5)));
    drawInside(element, box);
    return;
  }
  add(element, "text", { x: 10, y: 17 }, cut(mark + box.label, LABEL_CHARACTERS));
  add(element, "text", { x: 10, y: 32, class: "caption" }, cut(caption(box), LABEL_CHARACTERS + 3));
  const width = (box.width - 20) * shareOf(box);
  add(element, "rect", { class: "time", x: 10, y: box.height - 6, width, height: 3 });
}

function toggle(box) {
  const top = box.element.getBoundingClientRect().top;
  box.open = !box.open && !box.op;
  view.selected = box;
  draw();
  byId("canvas").scrollTop += box.element.getBoundingClientRect().top - top;
  box.element.focus({ preventScroll: true });
  box.element.querySelector("text").scrollIntoView({ block: "nearest", inline: "nearest" });
}

function collapse(box = root) {
  box.open = box === root;
  box.children.forEach(collapse);
}

function reveal(box) {
  collapse();
  for (let outer = box.parent; outer; outer = outer.parent) outer.open = true;
  view.selected = box;
  draw();
  box.element.scrollIntoView({ block: "center", inline: "center" });
}

function showDetails(box) {
  const panel = byId("details");
  panel.replaceChildren();
  if (!box) return add(panel, "p", {}, leaves.length ? HELP : "There are no ops to draw.");
  add(panel, "h2", {}, box.label);
  const source = data.sources[box.op?.source];
  const facts = {
    ...(box.op ? { type: box.op.type, ...source } : { holds: counted(box.count, "op") }),
    kernels: box.kernels > 1 && box.kernels,
    time: box.seconds && `${quantity(box.seconds, "s")} (${(100 * shareOf(box)).toFixed(1)}%)`,
    arithmetic: box.flops && quantity(box.flops, "FLOP"),
    reads: box.op?.inputs.join(", "),
  };
  const list = add(panel, "dl");
  for (const [name, value] of Object.entries(facts).filter(([, value]) => value)) {
    add(list, "dt", {}, name);
    add(list, "dd", {}, value);
  }
  if (!box.op) return;
  const users = leaves.filter((leaf) => leaf.op.from.some((index) => leaves[index] === box));
  const neighbours = { operands: box.op.from.map((index) => leaves[index]), "used by": users };
  for (const [name, others] of Object.entries(neighbours).filter(([, all]) => all.length)) {
    add(list, "dt", {}, name);
    for (const other of others.slice(0, MOST_CHILDREN)) {
      add(add(list, "dd"), "button", {}, `${other.label} ${other.op.type}`).onclick = () =>
        reveal(other);
    }
  }
}

function showMatch(query, find) {
  if (query !== view.query) Object.assign(view, { query, matches: find(), next: 0 });
  const { matches } = view;
  if (!matches.length) return void (byId("matches").textContent = "no match");
  const index = view.next++ % matches.length;
  byId("matches").textContent = `${index + 1} of ${matches.length}`;
  reveal(matches[index]);
}

function search(query) {
  const textOf = ({ op, parent }) =>
    [op.op, op.type, parent.label, ...op.inputs, ...Object.values(data.sources[op.source])];
  const has = (text) => text.toLowerCase().includes(query.toLowerCase());
  showMatch(query, () => leaves.filter((leaf) => textOf(leaf).some(has)));
}

function showListing() {
  const lines = (data.listings[byId("stage").selectedIndex]?.[1] ?? "").split("\n");
  byId("listing").replaceChildren();
  // In blocks, of which the browser lays out only those on the screen.
  for (let start = 0; start < lines.length; start += LINES_PER_BLOCK) {
    add(byId("listing"), "pre", {}, lines.slice(start, start + LINES_PER_BLOCK).join("\n"));
  }
}

function showSection() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.setAttribute("aria-current", link === current);
    byId(link.hash.slice(1)).hidden = link !== current;
  }
}

function zoomBy(factor) {
  view.zoom = Math.max(0.1, Math.min(3, view.zoom * factor));
  draw();
  view.selected?.element.scrollIntoView({ block: "center", inline: "center" });
}

byId("search").onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.value) search(target.value);
};
byId("slowest").onclick = () =>
  showMatch(null, () => [...leaves].sort((a, b) => b.seconds - a.seconds));
byId("collapse").onclick = () => {
  collapse();
  view.selected = null;
  draw();
};
byId("zoom-in").onclick = () => zoomBy(1.25);
byId("zoom-out").onclick = () => zoomBy(0.8);
data.listings.forEach(([name], index) => add(byId("stage"), "option", {}, `${index + 1}. ${name}`));
byId("stage").onchange = showListing;
window.onhashchange = showSection;
root.children.forEach((box) => (box.open = box.kind === "phase" || root.count < 24 && !box.op));
showSection();
showListing();
draw();

"use strict";
// Builds the tree of boxes from the page's data, and places the boxes that are open.

const BOX = { width: 184, height: 42, gapX: 14, gapY: 26, padding: 14, title: 30, perRow: 6 };
const MOST_CHILDREN = 48;

function buildTree(data) {
  const box = (kind, label) => ({ kind, label, children: [], edges: [], open: false });
  const groups = data.groups.map((group) => box(group.kind, group.label));
  const leaves = data.ops.map((op, position) => ({ ...box("op", op.op), op, position }));
  const attach = (child, index) => (child.parent = groups[index]).children.push(child);
  groups.forEach((group, index) => index && attach(group, data.groups[index].parent));
  leaves.forEach((leaf) => attach(leaf, leaf.op.group));
  const root = groups[0];
  sortByPosition(root);
  tidy(root);
  leaves.forEach((leaf) => leaf.op.from.forEach((index) => connect(leaves[index], leaf)));
  root.open = true;
  return { root, leaves };
}

// A box stands where a quarter of its arithmetic is done. Its first op would mislead, since an
// optimizer's scalars run first, and so would its last, since a weight's gradient may wait.
function sortByPosition(box) {
  if (box.op) return [box];
  const leaves = box.children.flatMap(sortByPosition).sort(byPosition);
  let left = leaves.reduce((sum, leaf) => sum + leaf.op.flops, 0) / 4;
  box.position = leaves.find((leaf) => (left -= leaf.op.flops) <= 0)?.position;
  box.children.sort(byPosition);
  return leaves;
}

const byPosition = (a, b) => a.position - b.position;

function tidy(box, depth = 0) {
  // "model" holding only "encoder" is one box, "model.encoder".
  while (box.parent && box.children.length === 1 && box.children[0].kind === "module") {
    const [only] = box.children;
    box.label += (box.kind === "module" ? "." : ": ") + only.label;
    box.children = only.children;
  }
  // No box shows more children than can be taken in, however large the graph is.
  while (box.children.length > MOST_CHILDREN) box.children = inRuns(box.children);
  const kernels = Number(box.kind === "kernel" || box.kind === "library");
  const { seconds = 0, flops = 0 } = box.op ?? {};
  Object.assign(box, { depth, count: box.op ? 1 : 0, seconds, flops, kernels });
  box.children.forEach((child, order) => {
    Object.assign(child, { parent: box, order });
    tidy(child, depth + 1);
    for (const total of ["count", "seconds", "flops", "kernels"]) box[total] += child[total];
  });
}

function inRuns(children) {
  const size = Math.min(MOST_CHILDREN, Math.ceil(Math.sqrt(children.length)));
  const runs = [];
  for (let start = 0; start < children.length; start += size) {
    const run = children.slice(start, start + size);
    const label = `parts ${start + 1} to ${start + run.length}`;
    runs.push({ kind: "run", label, children: run, edges: [], open: false });
  }
  return runs;
}

// An edge is drawn between the two siblings that hold its ends.
function connect(from, to) {
  while (from.depth > to.depth) from = from.parent;
  while (to.depth > from.depth) to = to.parent;
  while (from.parent !== to.parent) [from, to] = [from.parent, to.parent];
  if (from !== to && !to.edges.includes(from)) to.edges.push(from);
}

// Gives each visible box a size, and a place within its parent.
function layOut(box) {
  if (!box.open) return Object.assign(box, { width: BOX.width, height: BOX.height });
  box.children.forEach(layOut);
  const rows = rowsOf(box.children);
  const widthOf = (row) => row.reduce((sum, child) => sum + child.width + BOX.gapX, -BOX.gapX);
  box.width = Math.max(BOX.width * 1.5, ...rows.map(widthOf)) + 2 * BOX.padding;
  let y = box.parent ? BOX.title : BOX.padding;
  for (const row of rows) {
    // Each box goes near those that feed it, which keeps edges from crossing.
    const placed = (child) => child.edges.filter((from) => from.order < child.order);
    const pull = (child) => mean(placed(child).map((from) => from.x + from.width / 2)) ?? Infinity;
    row.sort((a, b) => pull(a) - pull(b) || a.order - b.order);
    let x = (box.width - widthOf(row)) / 2;
    for (const child of row) {
      Object.assign(child, { x, y });
      x += child.width + BOX.gapX;
    }
    y += Math.max(...row.map((child) => child.height)) + BOX.gapY;
  }
  box.height = y - BOX.gapY + BOX.padding;
  return box;
}

function rowsOf(children) {
  const rows = [];
  for (const child of children) {
    const earlier = child.edges.filter((from) => from.order < child.order);
    child.row = Math.max(-1, ...earlier.map((from) => from.row)) + 1;
    while (rows[child.row]?.length >= BOX.perRow) child.row++;
    (rows[child.row] ??= []).push(child);
  }
  return rows;
}

function mean(numbers) {
  return numbers.length ? numbers.reduce((a, b) => a + b) / numbers.length : undefined;
}

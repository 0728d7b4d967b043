// The graph explorer: layers are rows, positions are columns, and a selected node shows its edges and examples.

const EDGES_AT_FIRST = 120;
const EDGES_OF_A_NODE = 25; // drawn on each side of the selected node; the panel lists them all
const GUTTER = 46;
const TALLEST = 900;
const LABELLED = { width: 60, height: 22, labelled: true };
const DOTS = { width: 17, height: 17, labelled: false };

const isEnd = node => node.kind === "token" || node.kind === "answer";
const bySize = (a, b) => Math.abs(b.effect ?? 0) - Math.abs(a.effect ?? 0);

function groupsOf(nodes, key) {
  const groups = new Map();
  for (const node of nodes) groups.set(key(node), [...(groups.get(key(node)) ?? []), node]);
  return [...groups].sort(([a], [b]) => a - b).map(([, members]) => members);
}

// Give each node a slot in the cell of its layer and position. Crowded columns get the spare width, and then wrap.
function layOut(nodes, room, slot) {
  const columns = groupsOf(nodes, node => (node.position < 0 ? Infinity : node.position)).map(members => ({
    members,
    slots: 1,
    crowd: Math.max(...groupsOf(members, node => node.layer).map(cell => cell.length)),
    // A column of nothing but a token needs no room for a label, which stands under it.
    slot: members.every(node => node.kind === "token") ? { ...slot, width: DOTS.width, labelled: false } : slot,
  }));
  const used = () => columns.reduce((sum, column) => sum + column.slots * column.slot.width + 4, GUTTER);
  const crowding = column => column.crowd / column.slots;
  const widest = Math.max(room, used() + (slot.labelled ? 0 : 6 * slot.width));
  while (columns.length && used() + slot.width <= widest) {
    const column = columns.reduce((most, other) => (crowding(other) > crowding(most) ? other : most));
    if (crowding(column) <= 1) break;
    column.slots += 1;
  }
  const spare = Math.max(room - used(), 0) / columns.length;
  let width = GUTTER;
  for (const column of columns) {
    Object.assign(column, { left: width, width: column.slots * column.slot.width + 4 + spare });
    width += column.width;
  }

  const layers = groupsOf(nodes, node => -node.layer);
  const gap = Math.min(Math.max(300 / layers.length, 14), 50);
  const places = new Map();
  let height = 0;
  const rows = layers.map(members => {
    const cells = columns.map(column => column.members.filter(node => node.layer === members[0].layer).sort(bySize));
    const lines = Math.max(...cells.map((cell, index) => Math.ceil(cell.length / columns[index].slots)));
    cells.forEach((cell, index) => {
      const column = columns[index];
      cell.forEach((node, rank) => {
        const line = Math.floor(rank / column.slots);
        const across = (rank % column.slots) - (Math.min(column.slots, cell.length - line * column.slots) - 1) / 2;
        const x = column.left + column.width / 2 + (across * (column.width - 4)) / column.slots;
        places.set(node, { x, y: height + gap / 2 + (line + 0.5) * slot.height, labelled: column.slot.labelled });
      });
    });
    const row = { members, top: height, height: lines * slot.height + gap };
    height += row.height;
    return row;
  });
  return { columns, rows, places, width, height };
}

function nameOf(node) {
  const label = isEnd(node) ? `${node.kind} ${quoted(node.label)}` : glyphs(node.label);
  if (node.position < 0 || node.kind === "answer") return label;
  return `${label} at ${node.position}${node.kind === "token" || !node.token ? "" : ` ${quoted(node.token)}`}`;
}

function band({ members, top, height }) {
  const name = members[0].layer < 0 ? "input" : members.every(isEnd) ? "output" : `L${members[0].layer}`;
  return element("div", { className: "band", style: pixels({ top, height }) }, element("span", {}, name));
}

function columnLabel({ members, left, width }, top, upright) {
  const token = members.find(node => node.kind === "token") ?? members.find(node => node.kind !== "answer") ?? members[0];
  const text = token.position < 0 ? "all" : glyphs(token.token).trim() || "·";
  const style = pixels(upright ? { left: left + width / 2 - 7, top, height: 70 } : { left, top, width });
  return element("div", { className: upright ? "column upright" : "column", style, title: text }, text);
}

function edgePath({ from, to, weight }, places, reach) {
  const [start, end] = [places.get(from), places.get(to)];
  const middle = (start.y + end.y) / 2;
  // An edge within a column bows, so that it does not seem to stop at the nodes on its way.
  const bow = Math.abs(start.x - end.x) < 8 ? Math.min(Math.abs(start.y - end.y) / 6, 45) : 0;
  const size = Math.abs(weight) / (reach || 1);
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("d", `M${start.x},${start.y} C${start.x - bow},${middle} ${end.x - bow},${middle} ${end.x},${end.y}`);
  const stroke = weight < 0 ? "var(--red)" : "var(--blue)";
  Object.assign(path.style, { stroke, strokeWidth: 0.6 + 3.4 * size, opacity: 0.16 + 0.6 * size });
  return path;
}

function nodeDetails(node, data, choose) {
  const facts = [
    ["Kind", isEnd(node) ? node.kind : `${node.kind} of layer ${node.layer}`],
    ["Position", node.position < 0 ? "all" : `${node.position} ${quoted(node.token)}`],
    ["Estimated effect", figures(node.effect)],
    ["Exact patch", figures(node.exact)],
    ...(node.promotes ? [["Promotes", glyphs(node.promotes)]] : []),
  ];
  const parts = [
    element("h2", { tabIndex: -1 }, nameOf(node)),
    factList(facts),
  ];
  const reach = largest([...node.inputs, ...node.outputs].map(edge => edge.weight));
  for (const [side, edges, end] of [["Inputs", node.inputs, "from"], ["Outputs", node.outputs, "to"]]) {
    if (!edges.length) continue;
    const rows = edges.map(edge => ({ name: nameOf(edge[end]), value: edge.weight, choose: () => choose(edge[end]) }));
    parts.push(element("section", { className: side.toLowerCase() }, heading(side, data.value_label), barList(rows, 6, { reach })));
  }
  if (node.examples?.length) {
    const most = largest(node.examples.flatMap(example => example.values));
    const title = heading("Examples", `darkest at ±${figures(most)}`);
    parts.push(element("section", { className: "examples" }, title, ...node.examples.map(example => passage(example, most, data.colours))));
  }
  return parts;
}

function nodeList(title, nodes, choose) {
  const rows = nodes.map(node => ({ name: nameOf(node), value: node.effect, choose: () => choose(node) }));
  return [element("h2", {}, title), element("p", { className: "soft" }, "By estimated effect"), barList(rows, 18)];
}

function draw(data, main) {
  const nodes = data.nodes.map(node => ({ ...node, inputs: [], outputs: [] }));
  const edges = data.edges.map(([from, to, weight]) => ({ from: nodes[from], to: nodes[to], weight }));
  for (const edge of edges) {
    edge.from.outputs.push(edge);
    edge.to.inputs.push(edge);
  }
  const ranked = [...nodes].sort(bySize);
  const reach = largest(nodes.filter(node => !isEnd(node)).map(node => node.effect)) || 1;

  const search = element("input", { type: "search", size: 14 });
  const slider = element("input", { type: "range", min: 0, max: edges.length });
  slider.value = Math.min(EDGES_AT_FIRST, edges.length);
  const drawnCount = element("output", { className: "soft" });
  const graph = element("div", { className: "graph", attributes: { role: "group", "aria-label": "Nodes" } });
  const stage = element("div", { className: "stage", tabIndex: -1 }, graph);
  const details = element("aside", { className: "details", attributes: { "aria-live": "polite" } });
  const lines = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const tip = element("div", { className: "tip", hidden: true });
  const help = "Blue is positive and red negative; dashed nodes are error terms. Select a node by a click, or by the arrow keys and Enter. Escape clears it.";
  main.append(
    element("div", { className: "controls" }, element("label", {}, "Find a node", search), element("label", {}, "Edges", slider), drawnCount),
    element("div", { className: "beside explorer" }, stage, details),
    element("p", { className: "soft" }, help),
  );

  let layout;
  let selected = null;
  const buttons = new Map();

  function matches() {
    const sought = search.value.trim().toLowerCase();
    return ranked.filter(node => `${nameOf(node)} ${node.promotes ?? ""}`.toLowerCase().includes(sought));
  }

  function paint() {
    const sides = selected && [selected.inputs, selected.outputs];
    const drawn = sides ? sides.flatMap(side => side.slice(0, EDGES_OF_A_NODE)) : edges.slice(0, slider.valueAsNumber);
    const strongest = largest(drawn.map(edge => edge.weight));
    lines.replaceChildren(...drawn.map(edge => edgePath(edge, layout.places, strongest)).reverse());
    drawnCount.value = `the strongest ${drawn.length} of ${sides ? `this node's ${sides.flat().length}` : edges.length}`;
    const lit = new Set(selected ? [selected, ...drawn.flatMap(edge => [edge.from, edge.to])] : matches());
    for (const [node, button] of buttons) {
      button.classList.toggle("faded", !lit.has(node));
      button.setAttribute("aria-pressed", node === selected);
    }
  }

  function select(node) {
    selected = node;
    const follow = other => {
      select(other);
      details.querySelector("h2").focus({ preventScroll: true });
    };
    const found = search.value.trim() ? matches() : null;
    const listed = () => nodeList(found ? `${found.length} found` : "Strongest nodes", found ?? ranked.filter(other => !isEnd(other)), follow);
    details.replaceChildren(...(node ? nodeDetails(node, data, follow) : listed()));
    details.scrollTop = 0;
    paint();
  }

  function nodeButton(node, { x, y, labelled }) {
    const share = Math.sign(node.effect) * Math.sqrt(Math.min(Math.abs(node.effect) / reach, 1));
    const side = isEnd(node) ? 13 : 9 + 7 * Math.abs(share);
    const size = labelled ? { width: LABELLED.width - 4, height: 18 } : { width: side, height: side };
    const colours = isEnd(node) ? { background: "#e3e7eb" } : shade(data.colours.diverging, 0.5 + 0.4 * share);
    const style = { ...pixels({ left: x, top: y, ...size }), ...colours };
    const button = element("button", { className: `node ${node.kind}`, style, attributes: { "aria-label": nameOf(node) } });
    if (labelled) button.append(glyphs(node.label));
    button.onclick = () => select(node === selected ? null : node);
    button.onmouseenter = button.onfocus = () => {
      Object.assign(tip, { hidden: false, textContent: `${nameOf(node).slice(0, 40)}  ${figures(node.effect)}` });
      const left = Math.max(Math.min(x - tip.offsetWidth / 2, layout.width - tip.offsetWidth - 1), 0);
      Object.assign(tip.style, pixels({ left, top: y > 32 ? y - 30 : y + 12 }));
    };
    button.onmouseleave = button.onblur = () => (tip.hidden = true);
    return button;
  }

  let room;
  function arrange() {
    if (room === stage.clientWidth) return;
    room = stage.clientWidth;
    layout = layOut(nodes, room, LABELLED);
    if (layout.width > room + 1 || layout.height > TALLEST) layout = layOut(nodes, room, DOTS);
    const upright = layout.columns.some(column => column.width < 48);
    const height = layout.height + (upright ? 76 : 22);
    buttons.clear();
    const inOrder = [...layout.places].sort(([, a], [, b]) => a.y - b.y || a.x - b.x);
    for (const [node, place] of inOrder) buttons.set(node, nodeButton(node, place));
    arrowKeys([...buttons.values()]);
    for (const layer of [graph, lines]) Object.assign(layer.style, pixels({ width: Math.floor(layout.width), height }));
    details.style.setProperty("--graph-height", `${height + 2}px`);
    const labels = layout.columns.map(column => columnLabel(column, layout.height + 3, upright));
    const rules = layout.columns.map(({ left }) => element("div", { className: "rule", style: pixels({ left, height }) }));
    graph.replaceChildren(...layout.rows.map(band), ...rules, lines, ...labels, ...buttons.values(), tip);
    stage.scrollLeft = layout.width; // the last positions are where the answer is made
    paint();
  }

  search.oninput = slider.oninput = () => select(null);
  search.addEventListener("keydown", event => event.key === "Enter" && select(matches()[0] ?? null));
  addEventListener("keydown", event => {
    if (event.key !== "Escape" || !selected) return;
    buttons.get(selected).focus();
    select(null);
  });
  arrange();
  select(null);
  addEventListener("resize", arrange);
}

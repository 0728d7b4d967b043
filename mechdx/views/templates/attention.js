// The attention browser: thumbnails of all heads, and for one head what a token attends to and what attends to it.

const THUMBNAIL = 40; // pixels along a side, at most
const WHOLE = 1000; // weights come in thousandths

const percent = weight => `${((100 * weight) / WHOLE).toFixed(1)}%`;
const depthOf = weight => Math.sqrt(weight / WHOLE); // or all but the strongest weight would be white
const keysOf = example => example.keys ?? example.tokens; // only cross-attention has keys of its own

// Draw queries as rows and keys as columns. Where weights share a pixel, it shows the largest.
function paintMatrix(canvas, weights, example, most, palette) {
  const [rows, columns] = [example.tokens.length, keysOf(example).length];
  const [height, width] = [Math.min(rows, most), Math.min(columns, most)];
  const strongest = new Uint16Array(height * width);
  weights.forEach((weight, index) => {
    const pixel = Math.floor((Math.floor(index / columns) * height) / rows) * width + Math.floor(((index % columns) * width) / columns);
    strongest[pixel] = Math.max(strongest[pixel], Math.min(weight, WHOLE));
  });
  const image = new ImageData(width, height);
  strongest.forEach((weight, pixel) => image.data.set(palette[weight], 4 * pixel));
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

// Mark one of some buttons as chosen. The Tab key then enters the group there.
function press(buttons, chosen) {
  buttons.forEach((button, index) => Object.assign(button, { ariaPressed: index === chosen, tabIndex: index === chosen ? 0 : -1 }));
}

// The tokens as buttons, with a mark where some are left out.
function tokenStrip(tokens, nHidden, choose) {
  const buttons = tokens.map((token, index) => {
    const button = element("button", {}, glyphs(token));
    for (const event of ["mouseenter", "focus", "click"]) button.addEventListener(event, () => choose(index));
    return button;
  });
  arrowKeys(buttons);
  const gap = nHidden ? [element("span", { className: "soft" }, ` [${nHidden} tokens] `)] : [];
  return { buttons, strip: element("div", { className: "passage tokens", dir: "auto" }, buttons[0], ...gap, ...buttons.slice(1)) };
}

function draw(data, main) {
  const palette = Array.from({ length: WHOLE + 1 }, (_, weight) => [...colourAt(data.colours.sequential, depthOf(weight)), 255]);
  const names = data.layers.flatMap(layer => data.heads.map(head => `${layer}.${head}`));
  const choice = element("select", {}, ...data.examples.map(example => new Option(glyphs(example.name))));
  const grid = element("div", { className: "heads", attributes: { role: "group", "aria-label": "Heads" } });
  grid.style.gridTemplateColumns = `auto repeat(${data.heads.length}, minmax(20px, ${THUMBNAIL + 4}px))`;
  const title = element("h2");
  const matrix = element("canvas", { attributes: { role: "img", "aria-label": "The head's attention weights" } });
  const row = element("div", { className: "row" });
  const sides = ["outgoing", "incoming"].map(className => element("section", { className }));
  const legend = "A row is a token that looks, and a column one that is looked at. Colour follows the square root of the weight.";
  const figure = element("figure", { className: "matrix" }, element("div", {}, matrix, row), element("figcaption", { className: "soft" }, legend));
  const layout = element("div", { className: "browser" }, element("div", { className: "stage", tabIndex: -1 }, grid), element("div", {}, title, ...sides, figure));
  layout.classList.toggle("wide", data.heads.length > 16);
  main.append(element("div", { className: "controls" }, element("label", {}, "Prompt", choice)), layout);

  let example, thumbnails, panels, token, key;
  let head = data.examples[0].weights.findIndex(Boolean);
  const nameOf = index => `${example.positions[index]} ${quoted(example.tokens[index])}`;

  const keyNameOf = index => (example.keys ? `${index} ${quoted(example.keys[index])}` : nameOf(index));
  const showToken = chosen => show(chosen, example.keys ? key : chosen);
  const showKey = chosen => show(example.keys ? token : chosen, chosen);

  function show(chosenToken, chosenKey) {
    [token, key] = [chosenToken, chosenKey];
    const [size, nKeys] = [example.tokens.length, keysOf(example).length];
    const weights = example.weights[head] ?? Array(size * nKeys).fill(0);
    const outgoing = weights.slice(token * nKeys, (token + 1) * nKeys);
    const incoming = example.tokens.map((_, query) => weights[query * nKeys + key]);
    [outgoing, incoming].forEach((values, side) => {
      const { buttons, caption, list } = panels[side];
      const named = side ? nameOf : keyNameOf;
      caption.textContent = side ? `${keyNameOf(key)} is attended to by` : `${nameOf(token)} attends to`;
      buttons.forEach((button, index) => {
        Object.assign(button.style, shade(data.colours.sequential, depthOf(values[index])));
        button.title = button.ariaLabel = `${named(index)}: ${percent(values[index])}`;
      });
      press(buttons, side ? token : key);
      const rows = values.map((value, index) => ({ name: named(index), value })).filter(({ value }) => value);
      const rest = example.elsewhere?.[head][token];
      if (!side && rest > 0) rows.push({ name: "all that is not shown", value: rest });
      const strongest = rows.sort((a, b) => b.value - a.value).slice(0, 3);
      list.replaceChildren(barList(strongest, 3, { reach: WHOLE, colour: data.colours.sequential[5], format: percent }));
    });
    Object.assign(row.style, { top: `${(100 * token) / size}%`, height: `${100 / size}%` });
  }

  function showHead(chosen) {
    head = chosen;
    title.textContent = `Head ${names[head]}${example.weights[head] ? "" : " was not measured on this prompt"}`;
    press(thumbnails, head);
    paintMatrix(matrix, example.weights[head] ?? [], example, Infinity, palette);
    showToken(token);
  }

  function thumbnail(weights, index) {
    const canvas = element("canvas", { width: 1, height: 1 });
    if (weights) paintMatrix(canvas, weights, example, THUMBNAIL, palette);
    const button = element("button", { title: names[index], ariaLabel: `Head ${names[index]}`, disabled: !weights }, canvas);
    for (const event of ["focus", "click"]) button.addEventListener(event, () => showHead(index));
    return button;
  }

  function showExample() {
    example = data.examples[choice.selectedIndex];
    [token, key] = [example.tokens.length - 1, 0];
    thumbnails = example.weights.map(thumbnail);
    arrowKeys(thumbnails.filter(button => !button.disabled));
    const label = number => element("span", { className: "soft" }, String(number));
    const rows = data.layers.map((layer, index) => [label(`L${layer}`), ...thumbnails.slice(index * data.heads.length, (index + 1) * data.heads.length)]);
    grid.replaceChildren(label(""), ...data.heads.map(label), ...rows.flat());
    const nHidden = example.positions.at(-1) + 1 - example.tokens.length;
    panels = sides.map((section, side) => {
      const strip = side ? tokenStrip(example.tokens, nHidden, showToken) : tokenStrip(keysOf(example), nHidden, showKey);
      const panel = { ...strip, caption: element("h3"), list: element("div", { className: "strongest" }) };
      section.replaceChildren(panel.caption, panel.strip, panel.list);
      return panel;
    });
    showHead(head);
  }

  matrix.addEventListener("mousemove", event => {
    const place = (share, size) => Math.min(Math.max(Math.floor(share * size), 0), size - 1);
    const [query, column] = [place(event.offsetY / matrix.clientHeight, matrix.height), place(event.offsetX / matrix.clientWidth, matrix.width)];
    matrix.title = `${nameOf(query)} → ${keyNameOf(column)}: ${percent(example.weights[head]?.[query * matrix.width + column] ?? 0)}`;
    show(query, example.keys ? column : query);
  });
  choice.addEventListener("change", showExample);
  showExample();
}

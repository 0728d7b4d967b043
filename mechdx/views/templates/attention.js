// The attention browser: thumbnails of all heads, and for one head what a token attends to and what attends to it.

const THUMBNAIL = 40; // pixels along a side, at most
const WHOLE = 1000; // weights come in thousandths

const percent = weight => `${((100 * weight) / WHOLE).toFixed(1)}%`;
const depthOf = weight => Math.sqrt(weight / WHOLE); // or all but the strongest weight would be white

// Draw queries as rows and keys as columns. Where weights share a pixel, it shows the largest.
function paintMatrix(canvas, weights, size, side, palette) {
  const strongest = new Uint16Array(side * side);
  weights.forEach((weight, index) => {
    const pixel = Math.floor((Math.floor(index / size) * side) / size) * side + Math.floor(((index % size) * side) / size);
    strongest[pixel] = Math.max(strongest[pixel], Math.min(weight, WHOLE));
  });
  const image = new ImageData(side, side);
  strongest.forEach((weight, pixel) => image.data.set(palette[weight], 4 * pixel));
  Object.assign(canvas, { width: side, height: side }).getContext("2d").putImageData(image, 0, 0);
}

// Mark one of some buttons as chosen. The Tab key then enters the group there.
function press(buttons, chosen) {
  buttons.forEach((button, index) => Object.assign(button, { ariaPressed: index === chosen, tabIndex: index === chosen ? 0 : -1 }));
}

// The tokens as buttons, with a mark where some are left out.
function tokenStrip(example, choose) {
  const buttons = example.tokens.map((token, index) => {
    const button = element("button", {}, glyphs(token));
    for (const event of ["mouseenter", "focus", "click"]) button.addEventListener(event, () => choose(index));
    return button;
  });
  arrowKeys(buttons);
  const nHidden = example.positions.at(-1) + 1 - buttons.length;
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

  let example, thumbnails, panels, token;
  let head = data.examples[0].weights.findIndex(Boolean);
  const nameOf = index => `${example.positions[index]} ${quoted(example.tokens[index])}`;

  function showToken(chosen) {
    token = chosen;
    const size = example.tokens.length;
    const weights = example.weights[head] ?? Array(size * size).fill(0);
    const outgoing = weights.slice(token * size, (token + 1) * size);
    const incoming = outgoing.map((_, query) => weights[query * size + token]);
    [outgoing, incoming].forEach((values, side) => {
      const { buttons, caption, list } = panels[side];
      caption.textContent = `${nameOf(token)} ${side ? "is attended to by" : "attends to"}`;
      buttons.forEach((button, index) => {
        Object.assign(button.style, shade(data.colours.sequential, depthOf(values[index])));
        button.title = button.ariaLabel = `${nameOf(index)}: ${percent(values[index])}`;
      });
      press(buttons, token);
      const rows = values.map((value, index) => ({ name: nameOf(index), value })).filter(({ value }) => value);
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
    paintMatrix(matrix, example.weights[head] ?? [], example.tokens.length, example.tokens.length, palette);
    showToken(token);
  }

  function thumbnail(weights, index) {
    const canvas = element("canvas", { width: 1, height: 1 });
    if (weights) paintMatrix(canvas, weights, example.tokens.length, Math.min(example.tokens.length, THUMBNAIL), palette);
    const button = element("button", { title: names[index], ariaLabel: `Head ${names[index]}`, disabled: !weights }, canvas);
    for (const event of ["focus", "click"]) button.addEventListener(event, () => showHead(index));
    return button;
  }

  function showExample() {
    example = data.examples[choice.selectedIndex];
    token = example.tokens.length - 1;
    thumbnails = example.weights.map(thumbnail);
    arrowKeys(thumbnails.filter(button => !button.disabled));
    const label = number => element("span", { className: "soft" }, String(number));
    const rows = data.layers.map((layer, index) => [label(`L${layer}`), ...thumbnails.slice(index * data.heads.length, (index + 1) * data.heads.length)]);
    grid.replaceChildren(label(""), ...data.heads.map(label), ...rows.flat());
    panels = sides.map(section => {
      const panel = { ...tokenStrip(example, showToken), caption: element("h3"), list: element("div", { className: "strongest" }) };
      section.replaceChildren(panel.caption, panel.strip, panel.list);
      return panel;
    });
    showHead(head);
  }

  matrix.addEventListener("mousemove", event => {
    const place = pixel => Math.min(Math.max(Math.floor((pixel / matrix.clientWidth) * matrix.width), 0), matrix.width - 1);
    const [query, key] = [place(event.offsetY), place(event.offsetX)];
    matrix.title = `${nameOf(query)} → ${nameOf(key)}: ${percent(example.weights[head]?.[query * matrix.width + key] ?? 0)}`;
    showToken(query);
  });
  choice.addEventListener("change", showExample);
  showExample();
}

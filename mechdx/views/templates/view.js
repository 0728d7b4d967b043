// What the interactive views share: tokens, colours, lists of bars and arrow keys.

// A token with its line breaks, control characters and overrides of the text's direction spelled out.
function glyphs(text) {
  const spell = character => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\n", "↵").replaceAll("\t", "→").replace(/[\x00-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, spell);
}

const quoted = text => `“${glyphs(text)}”`;
const largest = values => values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0);
const pixels = sizes => Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));

function figures(value) {
  if (value === null) return "not measured";
  const tiny = value !== 0 && Math.abs(value) < 1e-3;
  return (tiny ? value.toExponential(1) : String(Number(value.toPrecision(3)))).replace(/^-/, "−");
}

// The red, green and blue at a place from 0 to 1 along a list of colours.
function colourAt(colours, place) {
  const along = Math.min(Math.max(place, 0), 1) * (colours.length - 1);
  const index = Math.min(Math.floor(along), colours.length - 2);
  const channel = (colour, start) => parseInt(colour.slice(start, start + 2), 16);
  const mix = (low, high) => Math.round(low + (high - low) * (along - index));
  return [1, 3, 5].map(start => mix(channel(colours[index], start), channel(colours[index + 1], start)));
}

// A background from a list of colours, with ink that can be read on it.
function shade(colours, place) {
  const [red, green, blue] = colourAt(colours, place);
  const dark = 0.3 * red + 0.59 * green + 0.11 * blue < 130;
  return { background: `rgb(${red}, ${green}, ${blue})`, color: dark ? "white" : "var(--ink)" };
}

// Running text, with each token shaded by its value. `reach` gets the darkest shade.
function passage({ tokens, values }, reach, colours) {
  const spans = tokens.map((token, index) => {
    const style = values[index] === null ? {} : shade(colours.diverging, 0.5 + (0.4 * values[index]) / (reach || 1));
    return element("span", { style, title: figures(values[index]) }, glyphs(token));
  });
  return element("div", { className: "passage", dir: "auto" }, ...spans);
}

function heading(title, note) {
  return element("h3", {}, `${title} `, element("span", { className: "soft" }, note));
}

function factList(facts) {
  return element("dl", {}, ...facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

// Rows of { name, value } with bars, which are buttons if they have a `choose`. Those past the first `shown` wait behind a button.
function barList(rows, shown, { reach = largest(rows.map(row => row.value)), colour, format = figures } = {}) {
  const item = ({ name, value, choose }) => {
    const background = colour ?? (value < 0 ? "var(--red)" : "var(--blue)");
    const bar = element("span", { className: "bar", style: { width: `${(100 * Math.abs(value)) / (reach || 1)}%`, background } });
    const parts = [element("span", { className: "name" }, name), bar, element("span", { className: "number" }, format(value))];
    return element("li", {}, element(choose ? "button" : "div", { onclick: choose, title: name }, ...parts));
  };
  const list = element("ul", { className: "bars" }, ...rows.slice(0, shown).map(item));
  const more = element("button", { className: "more", hidden: rows.length <= shown }, `${rows.length - shown} more`);
  more.onclick = () => {
    list.append(...rows.slice(shown).map(item));
    list.children[shown].firstChild.focus();
    more.hidden = true;
  };
  return element("div", {}, list, more);
}

// Make the buttons one stop of the Tab key, and move among them with the arrow keys as they lie on the screen.
// Left and right follow their order; up and down go to the nearest one in another line.
function arrowKeys(buttons) {
  const centre = button => {
    const box = button.getBoundingClientRect();
    return { x: box.left + box.width / 2, y: box.top + box.height / 2 };
  };
  const nearest = (from, direction) => {
    const { x, y } = centre(from);
    const others = buttons.map(button => ({ button, ...centre(button) })).filter(other => (other.y - y) * direction > 4);
    const distance = other => 1000 * Math.abs(Math.round(other.y - y)) + Math.abs(other.x - x);
    return others.sort((a, b) => distance(a) - distance(b))[0]?.button;
  };
  buttons.forEach((button, index) => {
    button.tabIndex = index ? -1 : 0;
    button.addEventListener("focus", () => buttons.forEach(other => (other.tabIndex = other === button ? 0 : -1)));
    button.addEventListener("keydown", event => {
      const target = {
        ArrowLeft: () => buttons[index - 1],
        ArrowRight: () => buttons[index + 1],
        ArrowUp: () => nearest(button, -1),
        ArrowDown: () => nearest(button, 1),
        Home: () => buttons[0],
        End: () => buttons.at(-1),
      }[event.key];
      if (!target) return;
      event.preventDefault();
      target()?.focus();
    });
  });
}

// `draw` is the view's own function, in the script that follows.
reportHeight();
unpack("view").then(text => draw(JSON.parse(text), document.querySelector("main")));

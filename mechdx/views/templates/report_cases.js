// A list of cases with filters and pages. Text only ever goes into text nodes.

const PAGE_SIZE = 10, MOST_CHARACTERS = 420, MOST_LINES = 6, MOST_CHOICES = 60;
const HEADING = ["id", "label", "half"], TEXTS = ["set_apart", "explanation", "prompt", "expected", "reply", "foil", "media"];
const number = value => value.toLocaleString("en-US");
const nameOf = column => column.replace(/^meta\./, "").replace(/^set_apart$/, "set apart");

function marked(text, pattern) {
  if (!pattern) return [text];
  return text.split(pattern, 2001).length > 2000 ? [text]
    : text.split(pattern).map((part, at) => at % 2 ? element("mark", {}, part) : part);
}

// A long text shows its start and its end, where the answer tends to be; or else what was searched for.
function excerpt(text, pattern) {
  const start = text.slice(0, MOST_CHARACTERS / 2).split("\n").slice(0, MOST_LINES / 2).join("\n");
  const end = text.slice(-MOST_CHARACTERS / 2).split("\n").slice(-MOST_LINES / 2).join("\n");
  if (start.length + end.length + 60 >= text.length) return text;
  const found = pattern && !pattern.test(start) && !pattern.test(end) && pattern.exec(text);
  const middle = found ? [text.slice(Math.max(found.index - 60, 0), found.index + found[0].length + 60)] : [];
  return [start, ...middle, end].join(" […] ").replace(/[\ud800-\udfff]/gu, "");
}

function expandable(text, pattern) {
  const short = excerpt(text, pattern), shown = element("span", {}, ...marked(short, pattern));
  if (short === text) return [shown];
  const more = `Show all ${number(text.length)} characters`;
  const button = element("button", { className: "expand", ariaExpanded: "false" }, more);
  button.onclick = () => {
    const whole = button.ariaExpanded === "false";
    shown.replaceChildren(...marked(whole ? text : short, pattern));
    Object.assign(button, { ariaExpanded: String(whole), textContent: whole ? "Show less" : more });
  };
  return [shown, button];
}

function caseOf(columns, row, pattern) {
  const value = name => columns.get(name)?.[row] ?? "";
  const label = value("label"), fields = element("dl", { className: "fields" }), meta = element("div", { className: "meta" });
  const others = [...columns.keys()].filter(name => !HEADING.includes(name) && !TEXTS.includes(name));
  for (const name of [...TEXTS, ...others].filter(value)) {
    const text = name === "margin" && isFinite(value(name)) ? String(+Number(value(name)).toPrecision(3)) : value(name);
    if (TEXTS.includes(name) || text.length > 60 || text.includes("\n")) {
      fields.append(element("dt", {}, nameOf(name)), element("dd", {}, ...expandable(text, pattern)));
    } else {
      meta.append(element("span", {}, element("span", { className: "soft" }, `${nameOf(name)} `), ...marked(text, pattern)), " ");
    }
  }
  const heading = element("div", {},
    element("b", { className: "id" }, ...marked(value("id"), pattern)), " ",
    element("span", { className: `tag ${["pass", "fail"].includes(label) ? label : ""}` }, label), " ",
    element("span", { className: "soft" }, value("half")));
  return element("article", { className: "case" }, heading, fields, meta);
}

// Each value of a column among `rows`, with how often it occurs.
function tally(column, rows) {
  const counts = new Map();
  for (const row of rows) counts.set(column[row], (counts.get(column[row]) ?? 0) + 1);
  return [...counts];
}

function offer(select, counts) {
  counts.sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  select.choices = [null, ...counts.map(([value]) => value)];
  const options = counts.map(([value, count]) => new Option(`${value.slice(0, 80) || "(none)"} (${number(count)})`));
  select.replaceChildren(new Option("any"), ...options);
}

function showCases(place, { columns: pairs, selections, limit }) {
  const columns = new Map(pairs), rows = selections[place.dataset.cases], filters = element("div", { className: "filters" });
  const control = (title, tag, properties) => {
    const made = element(tag, properties);
    filters.append(element("label", {}, title, made));
    return made;
  };
  const search = control("Search", "input", { type: "search", name: "search", placeholder: "Text in any field" });
  const selects = ["label", "half"].filter(name => columns.has(name)).map(name => {
    const select = control(name === "label" ? "Label" : "Half", "select", { name });
    offer(select, tally(columns.get(name), rows));
    return [name, select];
  });
  const names = [...columns.keys()].filter(name =>
    (name.startsWith("meta.") || name === "set_apart") && rows.some(row => columns.get(name)[row]));
  const field = control("Field", "select", { name: "field" });
  const choice = control("is", "select", { name: "is" }), part = control("contains", "input", { name: "contains" });
  field.append(new Option("any"), ...names.map(name => new Option(nameOf(name))));
  field.parentNode.hidden = !names.length;

  const status = element("output"), list = element("div");
  const previous = element("button", {}, "Previous"), next = element("button", {}, "Next");
  let kept = rows, first = 0, pattern = null;

  function draw() {
    const shown = kept.slice(first, first + PAGE_SIZE);
    const all = `${number(rows.length)} case${rows.length === 1 ? "" : "s"}`;
    const among = kept.length === rows.length ? all : `${number(kept.length)} that match, out of ${all}`;
    status.value = shown.length ? `${number(first + 1)} to ${number(first + shown.length)} of ${among}` : `No match in ${all}`;
    previous.ariaDisabled = String(!first);
    next.ariaDisabled = String(first + PAGE_SIZE >= kept.length);
    previous.hidden = next.hidden = kept.length <= PAGE_SIZE;
    list.replaceChildren(...shown.map(row => caseOf(columns, row, pattern)));
  }

  function filter() {
    const literally = text => text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu") : null;
    const name = names[field.selectedIndex - 1], piece = literally(part.value.trim());
    const searched = pairs.filter(([one]) => one !== "label" && one !== "half").map(([, column]) => column);
    const wanted = [...selects, [name, choice]].filter(([, select]) => select.selectedIndex > 0)
      .map(([one, select]) => [columns.get(one), select.choices[select.selectedIndex]]);
    pattern = literally(search.value.trim());
    kept = rows.filter(row => wanted.every(([column, value]) => column[row] === value)
      && (!piece || piece.test(columns.get(name)[row]))
      && (!pattern || searched.some(column => pattern.test(column[row]))));
    first = 0;
    draw();
  }

  function chooseField() {
    const name = names[field.selectedIndex - 1], counts = name ? tally(columns.get(name), rows) : [];
    const few = counts.length <= MOST_CHOICES;
    offer(choice, few ? counts : []);
    part.value = "";
    choice.parentNode.hidden = !name || !few;
    part.parentNode.hidden = few;
  }

  filters.oninput = event => {
    if (event.target === field) chooseField();
    filter();
  };
  for (const [button, step] of [[previous, -PAGE_SIZE], [next, PAGE_SIZE]]) {
    button.onclick = () => {
      if (button.ariaDisabled === "true") return;
      first += step;
      draw();
    };
  }
  chooseField();
  draw();
  const cut = `To keep the notebook small, long texts are cut to ${number(limit ?? 0)} characters, and only those are searched. A saved report has them whole.`;
  place.replaceChildren(...(limit ? [element("p", { className: "soft" }, cut)] : []), filters,
    element("div", { className: "pager" }, status, previous, next), list);
}


// The case browser. Its whole state is the query of an address such as #cases?show=finding-1&is.label=fail&q=refund:
//   show: a selection's key      q, in, inside: the search      is.COLUMN, has.COLUMN: filters      case: an id      page

const PAGE_SIZE = 10, MOST_CHOICES = 60, TYPING_PAUSE = 200;
const SCOPES = [
  ["", "ids, prompts and answers", /^(prompt|earlier_messages|expected|reply|prediction|remedy-\d)(_[ab])?$/],
  ["id", "ids", /^id$/],
  ["prompt", "prompts", /^(prompt|earlier_messages)(_[ab])?$/],
  ["reply", "replies", /^(reply|prediction|remedy-\d)(_[ab])?$/],
  ["explanation", "what went wrong", /^explanation$/],
  ["metadata", "metadata", /^meta\./],
];
const brief = (text, most) => text.length > most ? `${[...text].slice(0, most - 1).join("")}…` : text;

function readTable({ columns, filters, selections, pictures, ...rest }) {
  const table = { ...rest, columns: new Map(columns), titles: new Map(filters), selections };
  table.rows = Array.from(columns[0]?.[1] ?? [], (_, row) => row);
  table.pictures = new Map(pictures.flatMap(([jpeg, rows]) => rows.map(row => [row, jpeg])));
  for (const selection of selections) selection.members = new Set(selection.rows);
  return table;
}

// The rows that a state keeps, and for each of its conditions the rows that all the others keep.
function select(table, state, found) {
  const selection = table.selections.find(one => one.key === state.get("show"));
  const conditions = new Map(selection ? [["show", row => selection.members.has(row)]] : []);
  for (const [key, wanted] of state) {
    const cells = table.columns.get(key.replace(/^(is|has)\./, "")), part = searcher(wanted, true);
    if (cells && key.startsWith("is.")) conditions.set(key, row => cells[row] === wanted);
    if (cells && key.startsWith("has.") && part) conditions.set(key, row => part(cells[row], 1).length > 0);
  }
  const keeping = (rows, without) => {
    const tests = [...conditions].filter(([key]) => key !== without).map(([, test]) => test);
    return rows.filter(row => (!found || found.has(row)) && tests.every(test => test(row)));
  };
  const ids = table.columns.get("id"), isNamed = row => ids[row] === state.get("q")?.trim();
  const kept = keeping(selection?.rows ?? table.rows);
  return { selection, rows: [...kept.filter(isNamed), ...kept.filter(row => !isNamed(row))], without: key => keeping(table.rows, key) };
}

// `go(state, isTyping)` takes the page to another state. Returns the function that draws a state.
function caseBrowser(place, table, go) {
  let state = new URLSearchParams(), shown = { rows: [] }, typing, searched = {};
  const changed = (changes, from = state) => {
    const next = new URLSearchParams(from);
    for (const [key, value] of Object.entries({ page: null, case: null, ...changes })) {
      if (value === null) next.delete(key);
      else next.set(key, value);
    }
    return next;
  };
  const labelled = (title, control) => element("label", {}, title, control);
  const typed = (key, properties) => {
    const input = element("input", { type: "search", name: key, ...properties });
    input.oninput = () => {
      clearTimeout(typing);
      typing = setTimeout(() => go(changed({ [key]: input.value || null }), true), TYPING_PAUSE);
    };
    input.refresh = () => input.value = state.get(key) ?? "";
    return input;
  };
  // `choices()` gives each option's value and text. The first stands for no filter.
  const chooser = (key, choices) => {
    const control = element("select", { name: key });
    let values = [];
    control.onchange = () => go(changed({ [key]: values[control.selectedIndex] }));
    control.refresh = () => {
      const options = choices();
      values = options.map(([value]) => value);
      control.replaceChildren(...options.map(([, text]) => new Option(text)));
      control.selectedIndex = Math.max(values.indexOf(state.get(key)), 0);
    };
    return control;
  };

  const titleOf = column => table.titles.get(column) ?? (column === "set_apart" ? "Set apart" : column.replace(/^meta\./, ""));
  function filterOf(column) {
    const cells = table.columns.get(column), values = [...new Set(cells)];
    if (values.length > MOST_CHOICES) return labelled(`${titleOf(column)} contains`, typed(`has.${column}`));
    values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    return labelled(titleOf(column), chooser(`is.${column}`, () => {
      const rows = shown.without(`is.${column}`), counts = new Map();
      for (const row of rows) counts.set(cells[row], (counts.get(cells[row]) ?? 0) + 1);
      const text = value => column === "change" && value === "none" ? "unchanged" : brief(value, 80) || "(none)";
      return [[null, `any (${number(rows.length)})`], ...values.map(value => [value, `${text(value)} (${number(counts.get(value) ?? 0)})`])];
    }));
  }

  const showing = chooser("show", () => {
    const rows = shown.without("show"), size = one => number(rows.filter(row => one.members.has(row)).length);
    const offered = table.selections.filter(one => one.rows.length);
    return [[null, `All cases (${number(rows.length)})`], ...offered.map(one => [one.key, `${brief(one.title.replaceAll("`", ""), 70)} (${size(one)})`])];
  });
  const inside = element("input", { type: "checkbox", name: "inside", onchange: () => go(changed({ inside: inside.checked ? "1" : null })) });
  inside.refresh = () => inside.checked = state.has("inside");
  const searching = element("div", { className: "filters" },
    labelled("Search", typed("q", { placeholder: "Words, or a case’s id" })),
    labelled("in", chooser("in", () => SCOPES.map(([key, title]) => [key || null, title]))),
    element("label", { className: "check" }, inside, " inside words too"));

  const optional = [...table.columns].filter(([name, cells]) => /^(meta\.|set_apart$)/.test(name) && cells.some(Boolean)).map(([name]) => name);
  const adding = element("select", { name: "add" }, new Option("choose a field"), ...optional.map(column => new Option(titleOf(column))));
  const addingLabel = labelled("Add a filter", adding), filters = new Map();
  addingLabel.hidden = !optional.length;
  const filtering = element("div", { className: "filters" }, labelled("Show", showing), addingLabel);
  const addFilter = column => {
    if (!filters.has(column) && table.columns.has(column)) addingLabel.before(filters.set(column, filterOf(column)).get(column));
    return filters.get(column)?.control;
  };
  adding.onchange = () => {
    const control = addFilter(optional[adding.selectedIndex - 1]);
    adding.selectedIndex = 0;
    control.refresh();
    control.focus();
  };
  for (const column of table.titles.keys()) addFilter(column);

  const status = element("output"), done = element("span", { className: "soft", role: "status" });
  const button = (text, onclick) => element("button", { onclick }, text);
  const exported = separator => spreadsheet(table, shown.selection, shown.rows, separator);
  const copying = (what, text) => done.textContent = copy(text) ? `Copied ${what}.` : "The browser did not allow copying.";
  const clear = element("a", { href: "#cases?" }, "Clear"), about = element("p", { className: "about" }), list = element("div");
  const tools = element("div", { className: "tools" }, status, clear, element("span", { className: "actions" },
    button("Copy", () => copying(counted(shown.rows.length, "case"), exported("\t"))),
    button("Download CSV", () => download("cases.csv", exported(","))),
    ...(parent === window ? [button("Copy link", () => copying("the link", location.href))] : [])), done);
  const turning = (text, step) => button(text, event => {
    if (event.target.ariaDisabled === "true") return;
    go(changed({ page: shown.page + step }));
    tools.scrollIntoView();
  });
  const previous = turning("Previous", -1), next = turning("Next", 1), pager = element("div", { className: "tools" }, previous, next);
  const cut = `To keep the notebook small, long texts are cut to ${number(table.limit ?? 0)} characters here, also in what is searched, copied and downloaded. A saved page has them whole.`;
  place.replaceChildren(...(table.limit ? [element("p", { className: "soft" }, cut)] : []), searching, filtering, about, tools, list, pager);

  // The rows that have what was typed. An id counts only whole, unless ids alone are searched.
  function search() {
    const key = JSON.stringify(["q", "in", "inside"].map(name => state.get(name)));
    if (searched.key === key) return searched;
    const find = searcher(state.get("q") ?? "", state.has("inside"));
    const [scope, , pattern] = SCOPES.find(([name]) => name === state.get("in")) ?? SCOPES[0];
    const columns = [...table.columns].filter(([name]) => pattern.test(name)).map(([, cells]) => cells);
    const isNamed = row => !scope && table.columns.get("id")[row] === state.get("q").trim();
    const found = find && new Set(table.rows.filter(row => isNamed(row) || columns.some(cells => find(cells[row], 1).length)));
    return searched = { key, found, hits: (column, text) => find && pattern.test(column) ? find(text) : [] };
  }

  return function draw(wanted) {
    state = wanted;
    const { found, hits } = search(), filtered = [...state.keys()].filter(key => /^(is|has)\./.test(key)).map(key => key.replace(/^\w+\./, ""));
    shown = select(table, state, found);
    const matching = shown.rows.length, isAlone = state.has("case");
    if (isAlone) shown.rows = table.rows.filter(row => table.columns.get("id")[row] === state.get("case"));
    const pages = Math.ceil(shown.rows.length / PAGE_SIZE);
    shown.page = Math.max(Math.min(parseInt(state.get("page")) || 1, pages), 1);
    filtered.forEach(addFilter);
    for (const control of place.querySelectorAll(".filters :is(input, select)")) control.refresh?.();

    const first = (shown.page - 1) * PAGE_SIZE, rows = shown.rows.slice(first, first + PAGE_SIZE), all = counted(table.rows.length, "case");
    const among = matching === table.rows.length ? all : `${number(matching)} that match, out of ${all}`;
    status.value = rows.length ? `${number(first + 1)} to ${number(first + rows.length)} of ${among}` : `No match in ${all}`;
    if (isAlone) status.value = rows.length ? "One case" : `There is no case “${state.get("case")}”`;
    Object.assign(clear, isAlone
      ? { href: `#cases?${changed({})}`, textContent: `Show the list (${number(matching)})` } : { href: "#cases?", textContent: "Clear" });
    clear.hidden = ![...state.keys()].some(key => key !== "page");
    about.textContent = shown.selection?.title.replaceAll("`", "") ?? "";
    searching.hidden = filtering.hidden = isAlone;
    done.textContent = "";
    previous.ariaDisabled = String(shown.page === 1);
    next.ariaDisabled = String(shown.page >= pages);
    pager.hidden = pages < 2;
    const view = { table, selection: shown.selection, search: hits, isAlone, notable: filtered.filter(column => column.startsWith("meta.")), link: changes => `#cases?${changed(changes)}` };
    list.replaceChildren(...rows.map(row => caseView(view, row)));
  };
}

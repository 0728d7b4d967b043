
// One case of the browser, with its evidence marked. Text only ever goes into text nodes.

const SHOWN_WHOLE = 700, EDGE = 200, AROUND = 90, MOST_WINDOWS = 3, SMALLEST_GAP = 60;
const number = value => value.toLocaleString("en-US");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const soft = text => element("span", { className: "soft" }, text);
const note = text => element("span", { className: "note", attributes: { "data-note": text } });
const outcomeTag = word => element("span", { className: `tag ${/^(pass|fail|fixed|broken)$/.test(word) ? word : ""}` }, word);

// The characters of `text` from `start` to `stop` as nodes, with the `marks` among them.
function painted(text, marks, start, stop, tidy = piece => piece) {
  const within = marks.filter(mark => mark.start < stop && start < mark.stop);
  const edges = within.flatMap(mark => [mark.start, mark.stop]).filter(at => start < at && at < stop);
  const cuts = [...new Set([start, ...edges, stop])].sort((a, b) => a - b);
  return cuts.slice(1).flatMap((to, index) => {
    const from = cuts[index], over = within.filter(mark => mark.start <= from && to <= mark.stop);
    const piece = tidy(text.slice(from, to));
    if (!over.length) return [piece];
    const notes = over.filter(mark => mark.note && Math.min(mark.stop, stop) === to).map(mark => note(mark.note));
    return [element("mark", { className: over.some(mark => mark.isHit) ? "hit" : "evidence" }, piece), ...notes];
  });
}

// The ranges to show of a long text: its start, its end, and what stands around its first marks.
function windowsOf(text, marks, start, stop) {
  if (stop - start <= SHOWN_WHOLE) return [[start, stop]];
  const within = marks.filter(mark => mark.start < stop && start < mark.stop);
  const first = [true, undefined].flatMap(isHit => within.filter(mark => mark.isHit === isHit).slice(0, MOST_WINDOWS));
  const around = first.map(mark => [mark.start - AROUND, Math.min(mark.stop, mark.start + 2 * EDGE) + AROUND]);
  const place = at => Math.min(Math.max(/[\udc00-\udfff]/.test(text[at] ?? "") ? at - 1 : at, start), stop);
  const merged = [];
  for (const [from, to] of [[start, start + EDGE], ...around, [stop - EDGE, stop]].sort((a, b) => a[0] - b[0])) {
    const last = merged.at(-1);
    if (last && from <= last[1] + SMALLEST_GAP) last[1] = Math.max(last[1], place(to));
    else merged.push([place(from), place(to)]);
  }
  return merged;
}

function excerptOf(text, marks, start, stop, tidy) {
  return windowsOf(text, marks, start, stop)
    .flatMap(([from, to], index) => [...(index ? [soft(" […] ")] : []), ...painted(text, marks, from, to, tidy)]);
}

// A short form with a button that draws the long one, which is not built until then.
function expandable(tag, short, long, more, isOpen) {
  const shown = element(tag), button = element("button", { className: "expand" });
  const show = whole => {
    shown.replaceChildren(...(whole ? long() : short()));
    Object.assign(button, { ariaExpanded: String(whole), textContent: whole ? "Show less" : more });
  };
  button.onclick = () => {
    show(button.ariaExpanded === "false");
    if (button.ariaExpanded === "false") button.scrollIntoView({ block: "nearest" });
  };
  show(isOpen);
  return [shown, button];
}

function textView(text, marks, isOpen) {
  const whole = () => painted(text, marks, 0, text.length);
  if (windowsOf(text, marks, 0, text.length).length === 1) return [element("span", {}, ...whole())];
  const more = `Show all ${number(text.length)} characters`;
  return expandable("span", () => excerptOf(text, marks, 0, text.length), whole, more, isOpen);
}

// An agent's run. Each step begins a line, and its further lines are indented, so that no text can pass for a step.
function runView(text, size, marks, isOpen) {
  let at = 0;
  const steps = text.split(/\n(?! )/).map(block => {
    const [opening = "", speaker = ""] = /^(Step \d+ \(.*?\)|Final answer): /.exec(block) ?? [];
    const step = { speaker, start: at + opening.length, stop: at + block.length };
    at = step.stop + 1;
    return step;
  });
  const tidy = piece => piece.replaceAll("\n    ", "\n");
  const isMarked = (step, isHit) => marks.some(mark => mark.isHit === isHit && mark.start < step.stop && step.start < mark.stop);
  const item = (step, draw) => {
    const role = /\((system|user|tool)\)$/.exec(step.speaker)?.[1] ?? "agent";
    const body = element("div", { className: "said" }, ...draw(text, marks, step.start, step.stop, tidy));
    const isFolded = role === "system" && draw === painted && step.stop - step.start > SHOWN_WHOLE && !isMarked(step, true);
    const parts = isFolded ? [element("details", {}, element("summary", {}, step.speaker), body)] : [soft(step.speaker), body];
    return element("div", { className: `turn ${role}` }, ...parts);
  };
  const first = [true, undefined].flatMap(isHit => steps.filter(step => isMarked(step, isHit)).slice(0, MOST_WINDOWS));
  const chosen = first.length ? steps.filter(step => first.includes(step)) : steps.slice(-2);
  const short = () => chosen.map(step => item(step, excerptOf)), long = () => steps.map(step => item(step, painted));
  return expandable("div", short, long, `Show all ${counted(size, "step")}`, isOpen);
}

// `view` has the `table`, the open `selection`, the `search` of a column, `link` to other states, and `isAlone`.
function caseView(view, row) {
  const { table, selection } = view, value = column => table.columns.get(column)?.[row] ?? "";
  const findings = table.selections.filter(one => one.is_finding && one.members.has(row));
  const marking = selection?.key.startsWith("finding") ? selection : findings[0];
  const spans = marking?.spans[row] ?? [], drawn = new Set(["id"]);

  function field(title, column, { text = value(column), steps = 0, after = [] } = {}) {
    drawn.add(column);
    const own = spans.filter(span => span.column === column), notes = own.filter(span => span.start === span.stop && span.note);
    if (!text && !notes.length) return [];
    const marks = [...own.filter(span => span.start < span.stop), ...view.search(column, text)];
    const content = steps ? runView(text, steps, marks, view.isAlone) : textView(text, marks, view.isAlone);
    content.splice(1, 0, ...notes.map(span => note(span.note)), ...after);
    return [element("dt", {}, title), element("dd", { attributes: { "data-column": column } }, ...content)];
  }

  function answer(suffix) {
    const of = name => name + suffix, steps = Number(value(of("steps"))), margin = value(of("margin"));
    for (const name of ["label", "steps", "margin"]) drawn.add(of(name));
    const lead = Number(margin) > 0 ? "the right answer leads" : "the right answer trails";
    const after = margin ? [soft(` (${lead} by a margin of ${+Math.abs(margin).toPrecision(3)})`)] : [];
    return [
      ...(suffix ? field("Its prompt", of("prompt")) : []),
      ...field(steps ? "Run" : "Reply", of("reply"), { steps }),
      ...field("Model’s answer", of("prediction"), { after }),
      ...field("Score", of("score")),
      ...field("Flagged as", suffix ? of("note") : "set_apart"),
    ];
  }

  const list = (...entries) => element("dl", { className: "fields" }, ...entries);
  const side = (name, label, entries) =>
    element("div", { className: "side" }, element("div", {}, element("b", {}, name), " ", outcomeTag(label)), list(...entries));
  const isRun = table.sides.some(({ suffix }) => Number(value(`steps${suffix}`)));
  const jpeg = table.pictures.get(row);
  const picture = jpeg ? [element("img", { className: "picture", src: `data:image/jpeg;base64,${jpeg}`, alt: "The case’s image" })] : [];
  const asked = [
    ...field("Earlier messages", "earlier_messages"), ...field(isRun ? "Task" : "Prompt", "prompt"),
    ...field("Shown with", "media", { after: picture }),
    ...field("Right answer", "expected"), ...field("Wrong answer on offer", "foil"),
  ];
  let sides = table.sides.map(({ name, suffix }) => [name, value(`label${suffix}`), answer(suffix)]);
  if (selection?.outcomes.length) {
    const replies = selection.replies[row], missing = [element("dt"), element("dd", {}, soft("This report did not store the reply."))];
    sides = ["Without the remedy", "With the remedy"].map((name, at) => [name, selection.outcomes[at],
      replies ? field("Answer", `remedy-${at}`, { text: replies[at] || "(empty)" }) : at ? missing : sides[0][2]]);
  }
  const remarks = [...field("What went wrong", "explanation"), ...field("Left out because", "reason")];
  const nameOf = column => table.titles.get(column) ?? column.replace(/^meta\./, "");
  const marked = [...new Set(spans.map(span => span.column))].filter(column => !drawn.has(column));
  const notable = [...marked, ...view.notable.filter(column => !drawn.has(column) && !marked.includes(column))];
  const shown = [...remarks, ...notable.flatMap(column => field(nameOf(column), column))];
  const others = [...table.columns.keys()].filter(column => !drawn.has(column) && column !== "change" && value(column));
  const hasHit = others.some(column => view.search(column, value(column)).length);
  const metadata = element("details", { className: "metadata", hidden: !others.length }, element("summary", {}, `Metadata (${others.length})`));
  const fill = () => metadata.children.length > 1 || metadata.append(list(...others.flatMap(column => field(nameOf(column), column))));
  metadata.ontoggle = fill;
  if ((metadata.open = hasHit || view.isAlone)) fill();

  const id = value("id"), outcome = table.sides.length > 1 ? value("change").replace("none", "unchanged") : value("label");
  const heading = element("div", { className: "heading" },
    element("a", { className: "id", href: view.link({ case: id }) }, id), ...(outcome && !selection?.outcomes.length ? [outcomeTag(outcome)] : []),
    ...findings.map(one => element("a", {
      className: `tag${one === marking ? " marking" : ""}`, title: one.title, href: view.link({ show: one.key, case: id }),
    }, one.key.replace("-", " "))));
  const body = sides.length > 1
    ? [list(...asked), element("div", { className: "sides" }, ...sides.map(entry => side(...entry))), list(...shown)]
    : [list(...asked, ...sides[0][2], ...shown)];
  return element("article", { className: "case" }, heading, ...body, metadata);
}

// Top examples: one unit at a time, with its passages, the spread of its activations and the tokens that it promotes.

const MOST_HISTOGRAMS = 3;

const sum = values => values.reduce((total, value) => total + value, 0);

// Bars on a log scale, since the activations that matter are the rare ones.
function histogram(name, counts, starts, [first, last]) {
  const tallest = Math.log(1 + largest(counts));
  const width = starts[1] - starts[0];
  const bars = counts.slice(first, last + 1).map((count, index) => {
    const start = starts[first + index];
    const style = { height: `${(100 * Math.log(1 + count)) / tallest}%`, background: start < 0 ? "var(--red)" : "var(--blue)" };
    return element("span", { style, title: `${figures(start)} to ${figures(start + width)}: ${count} tokens` });
  });
  const ends = [starts[first], (starts[first] + starts[last] + width) / 2, starts[last] + width].map(figures);
  const caption = `${name}${sum(counts).toLocaleString("en-US")} tokens`;
  return element("figure", {},
    element("figcaption", { className: "soft" }, caption),
    element("div", { className: "histogram", attributes: { role: "img", "aria-label": `From ${ends[0]} to ${ends[2]}` } }, ...bars),
    element("div", { className: "ticks soft" }, ...ends.map(end => element("span", {}, end))),
  );
}

function spread(unit, data) {
  const totalOf = rows => unit.bin_start.map((_, bin) => sum(rows.map(counts => counts[bin])));
  const total = totalOf(unit.histogram);
  if (!sum(total)) return [];
  const range = [total.findIndex(Boolean), total.findLastIndex(Boolean)];
  let series = data.groups.map((group, index) => [group && `${glyphs(group)}: `, unit.histogram[index]]);
  if (series.length > MOST_HISTOGRAMS) {
    const [own] = series.splice(data.groups.indexOf(unit.separates), 1);
    series = [own, ["the rest: ", totalOf(series.map(([, counts]) => counts))]];
  }
  const note = `counts on a log scale${sum(total) < data.n_tokens ? ", of a sample" : ""}`;
  const drawn = series.filter(([, counts]) => sum(counts));
  return [heading("Spread", note), ...drawn.map(([name, counts]) => histogram(name, counts, unit.bin_start, range))];
}

function unitFacts(unit, data) {
  const facts = [
    ["Strongest", figures(unit.peak)],
    ["Mean", `${figures(unit.mean)}, s.d. ${figures(unit.std)}`],
    ["Above zero", `${figures(100 * unit.above_zero)}% of tokens`],
  ];
  if (unit.separates) {
    const test = unit.auroc === null ? "not tested" : `AUROC ${unit.auroc.toFixed(2)}, corrected p = ${figures(unit.p)}`;
    facts.push([unit.p !== null && unit.p < 0.05 ? "Marks" : "Not shown to mark", `${quoted(unit.separates)}: ${test}`]);
  }
  const promoted = (unit.promoted ?? []).map(({ token, logit }) => ({ name: quoted(token), value: logit }));
  const promotes = promoted.length ? [heading("Promotes", "logits, on the direct path"), barList(promoted, 10)] : [];
  return [factList(facts), ...spread(unit, data), ...promotes];
}

function unitPassages(unit, data) {
  const reach = largest(unit.passages.flatMap(example => example.values));
  const items = unit.passages.map(example => {
    const source = [`document ${glyphs(example.document)}`, glyphs(example.group)].filter(Boolean).join(" · ");
    const caption = element("p", {}, element("b", {}, figures(example.peak)), element("span", { className: "soft" }, ` ${source}`));
    return element("li", {}, caption, passage(example, reach, data.colours));
  });
  return items.length ? items : [element("li", {}, "Its strongest activation in every window is zero.")];
}

function draw(data, main) {
  const options = data.units.map(unit => new Option(unit.separates ? `${unit.name} · ${glyphs(unit.separates)}` : unit.name));
  const choice = element("select", {}, ...options);
  const passages = element("ol", { className: "passages" });
  const details = element("aside", { className: "details" });
  const help = element("span", { className: "soft" }, "Blue is positive and red negative. Point at a token for its value.");
  main.append(
    element("div", { className: "controls" }, element("label", {}, "Unit", choice), help),
    element("div", { className: "beside" }, passages, details),
  );
  choice.onchange = () => {
    const unit = data.units[choice.selectedIndex];
    passages.replaceChildren(...unitPassages(unit, data));
    details.replaceChildren(...unitFacts(unit, data));
  };
  choice.onchange();
}

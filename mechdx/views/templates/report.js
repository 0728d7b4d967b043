
// Plots and lists of cases are unpacked and drawn when they are first opened.

let cases, plotly;

async function showPlot(place) {
  place.replaceChildren(element("span", { className: "soft" }, "Drawing…"));
  await (plotly ??= unpack("plotly").then(source => document.head.append(element("script", { text: source }))));
  const figure = JSON.parse(await unpack(`figure-${place.dataset.figure}`)), canvas = element("div");
  place.replaceChildren(canvas);
  await Plotly.newPlot(canvas, { ...figure, config: { displaylogo: false, showSendToCloud: false } });
}

async function fill(place) {
  place.dataset.state = "busy";
  try {
    if ("figure" in place.dataset) await showPlot(place);
    else showCases(place, await (cases ??= unpack("cases").then(JSON.parse)));
    place.dataset.state = "ready";
  } catch (error) {
    place.replaceChildren(element("p", { className: "problem" }, `This could not be shown (${error}).`));
    place.dataset.state = "failed";
  }
}

function fillWhatIsOpen() {
  for (const place of document.querySelectorAll(":is([data-figure], [data-cases]):not([data-state])")) {
    if (!place.closest("details:not([open])")) fill(place);
  }
}

document.addEventListener("toggle", fillWhatIsOpen, true);
fillWhatIsOpen();

// In a notebook's frame, following a link would load the notebook into it.
document.addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  const target = document.getElementById(link.getAttribute("href").slice(1));
  const details = target.id === "cases" ? target.querySelector("details") : target.closest("details");
  if (details) details.open = true;
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
});

reportHeight();

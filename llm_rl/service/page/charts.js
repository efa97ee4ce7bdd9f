import { element, figure, percent } from "./common.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [280, 140, 42, 268, 10, 120];
const PHASES = [["sample_seconds", "sample", ""], ["update_seconds", "update", "5 3"], ["sync_seconds", "sync", "1 3"]];

const curve = (key) => (run) => [{ points: run.curves.step.map((step, index) => [step, run.curves[key][index]]) }];
// Each chart is [title, series of a run, number format, tooltip, text if empty, note].
const chartsOf = (runs) => [
  ["Reward", curve("reward")],
  scoreChart(runs),
  ["KL to the start", curve("kl"), figure, "Nats a token.", "Needs a KL penalty"],
  ["Entropy", curve("entropy"), figure, "Nats a token."],
  ["Reply length", curve("mean_length"), figure, "Tokens."],
  ["Flat groups", curve("flat_groups"), percent, "Groups whose replies all score the same teach nothing."],
  ["Sampler gap", curve("sampler_gap"), figure, "How far the sampler's log-probabilities are from the trainer's."],
  ["Seconds", phases, figure, "Solid: sampling and grading. Dashed: the update. Dotted: sending weights."],
];

// Draws only the runs with the same metric and main reward as the first scored run, because they share one axis.
function scoreChart(runs) {
  const scored = runs.filter((run) => run.scores);
  const { title = "Held-out score", metric, main_reward: reward } = scored[0]?.scores ?? {};
  const isAlike = (run) => run.scores?.title === title && run.scores.main_reward === reward;
  const seriesOf = (run) => (isAlike(run) ? [{ points: run.evaluations.map((row) => [row.step, row.score, ...row.interval]) }] : []);
  const others = scored.filter((run) => !isAlike(run)).map((run) => run.name);
  const note = others.length ? `Scored in another way, and not drawn: ${others.join(", ")}` : "";
  return [title, seriesOf, metric === "pass@1" ? percent : figure, "The band is the 95% interval.", "No held-out data", note];
}

function phases(run) {
  return PHASES.map(([key, label, dashes]) => ({ ...curve(key)(run)[0], label, dashes }));
}

// Returns one card for each chart. Each run is a summary with a colour. A card's heading shows the first run's figures.
export function charts(runs) {
  return chartsOf(runs).map(([title, seriesOf, format = figure, hint = "", ifEmpty, note]) => {
    const series = runs
      .flatMap((run, number) => seriesOf(run).map((each) => ({ ...each, colour: run.colour, isMain: !number })))
      .map((each) => ({ ...each, points: each.points.filter((point) => point[1] != null) }))
      .filter((each) => each.points.length);
    const readout = element("output");
    const heading = element("header", {}, element("h3", {}, title), readout);
    const plot = series.length ? draw(series, format, readout) : blank((runs[0].step && ifEmpty) || "No data yet");
    plot.setAttribute("aria-label", title);
    return element("div", { className: "card chart", title: hint }, heading, plot, note && element("small", { className: "dim" }, note));
  });
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const canvas = (...children) => shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" }, ...children);
const blank = (text) => canvas(shape("text", { x: WIDTH / 2, y: HEIGHT / 2, "text-anchor": "middle" }, text));

// Returns round axis values that span low to high, at least `smallest` apart.
function ticks(low, high, smallest) {
  const rough = (high - low || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max([1, 2, 5, 10].find((factor) => factor * unit >= rough) * unit, smallest);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: Math.max(last - first, 1) + 1 }, (_, index) => (first + index) * gap);
}

// Returns the SVG plot. A point is [step, value], or [step, value, low, high] if it has an interval.
function draw(series, format, readout) {
  const points = series.flatMap((each) => each.points);
  const values = points.flatMap((point) => point.slice(1));
  const levels = ticks(Math.min(0, ...values), Math.max(0, ...values), 0);
  const lastStep = Math.max(1, ...points.map((point) => point[0]));
  const x = (step) => LEFT + ((RIGHT - LEFT) * step) / lastStep;
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const path = (each, column) => each.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`);

  const cursor = shape("line", { class: "cursor", y1: TOP, y2: BOTTOM, visibility: "hidden" });
  const plot = canvas(
    ...levels.flatMap((level) => [
      shape("line", { x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level) }),
      shape("text", { x: LEFT - 5, y: y(level) + 3.5, "text-anchor": "end" }, format(level)),
    ]),
    ...ticks(0, lastStep, 1)
      .filter((step) => step <= lastStep)
      .map((step) => shape("text", { x: x(step), y: BOTTOM + 14, "text-anchor": "middle" }, String(step))),
    cursor,
  );
  for (const { points, colour, dashes = "" } of series.toReversed()) {
    const banded = points.filter((point) => point.length > 2);
    const outline = [...path(banded, 2), ...path(banded, 3).reverse()].join(" ");
    if (banded.length) plot.append(shape("polygon", { points: outline, fill: colour, stroke: colour, opacity: 0.17 }));
    const stroke = { fill: "none", stroke: colour, "stroke-width": 1.7, "stroke-linejoin": "round", "stroke-dasharray": dashes };
    plot.append(shape("polyline", { points: path(points, 1).join(" "), ...stroke }));
    plot.append(shape("circle", { cx: x(points.at(-1)[0]), cy: y(points.at(-1)[1]), r: 2.6, fill: colour }));
  }

  const isPhased = series.some((each) => each.label);
  function showValuesAt(step, isPointing) {
    const nearest = ({ points }) => points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
    const shown = series.filter((each) => each.isMain || (isPointing && !isPhased));
    const figures = shown.map((each) => {
      const [, value, ...interval] = nearest(each);
      const range = interval.length && !isPointing ? ` (${interval.map(format).join(" to ")})` : "";
      const text = each.label ? `${each.label} ${value.toFixed(value < 10 ? 1 : 0)}` : format(value) + range;
      return element("span", { style: `color: ${each.colour}${each.label ? "; font-size: 11px" : ""}` }, text);
    });
    const at = nearest(series[0])[0];
    readout.replaceChildren(isPointing && !isPhased ? element("span", { className: "dim" }, `@${Math.round(at)}`) : "", ...figures);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(at));
    cursor.setAttribute("visibility", isPointing ? "visible" : "hidden");
  }
  plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    showValuesAt(((((event.clientX - box.left) * WIDTH) / box.width - LEFT) * lastStep) / (RIGHT - LEFT), true);
  };
  (plot.onpointerleave = () => showValuesAt(lastStep, false))();
  return plot;
}

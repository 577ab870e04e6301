// The view of one series: its state, chart, kernels and events.

const METRICS = {
  median_ms: ["Median", "ms"],
  tokens_per_s: ["Tokens per second", "tokens/s"],
  p90_ms: ["p90", "ms"],
  p99_ms: ["p99", "ms"],
  load_ms: ["Load time", "ms"],
  first_run_ms: ["First run", "ms"],
  peak_rss_bytes: ["Peak memory", "MiB"],
  package_bytes: ["Package size", "MiB"],
};
const RANGES = [[30, "30 days"], [90, "90 days"], [365, "1 year"], [Infinity, "All"]];

const card = (...children) => html("div", { class: "card" }, ...children);
const bar = (...children) => html("div", { class: "bar" }, ...children);
const runName = ([time, name]) => (name ? `${day(time)} (${name})` : day(time));

function stateCard(series, detail) {
  const fact = (name, value, more) =>
    html("div", { class: "name" }, html("small", {}, name), html("b", {}, value), html("small", {}, more));
  const causes = detail.causes.map(([what, before, after]) => `${what} ${before} → ${after}`);
  const notes = [series.note, causes.length && `Possible causes: ${causes.join("; ")}`];
  const text = notes.filter(Boolean).join("\n");
  const rate = detail.columns.tokens_per_s?.findLast((value) => value != null);
  return card(
    html(
      "div",
      { class: "facts" },
      fact("Median latency", amount(series.median, "ms"), rate && amount(rate, "tokens/s")),
      fact("Against the baseline", percent(series.change)),
      series.since != null && fact("Since", day(series.since), series.sinceLabel),
      fact("Latest run", day(series.last), detail.labels.at(-1)),
    ),
    text !== "" && html("p", { class: `notice ${tone(series.state)}` }, text),
  );
}

function legend(chart) {
  const swatch = (style, text) => {
    const box = { width: 16, height: 10 };
    const patch = svg("svg", { "aria-hidden": true, ...box }, svg("rect", { class: style, ...box }));
    return html("span", {}, patch, text);
  };
  const has = (selector) => chart.querySelector(selector) !== null;
  const kinds = Object.keys(KINDS).filter((kind) => has(`[data-kind=${kind}]`));
  return [
    has(".band") && swatch("band", "Noise: 10th to 90th percentile of launches"),
    has(".red-span") && swatch("red-span", "Failing"),
    ...kinds.map((kind) => html("span", {}, symbol(kind), label(kind))),
  ].filter(Boolean);
}

// Returns the card, and a function that draws its chart at the present width.
function trendCard(series, detail) {
  const [chart, draw] = trendChart(detail);
  const keys = html("div", { class: "legend" });
  const age = (time) => (series.last - time) / DAY;
  const ranges = RANGES.filter(([days]) => days === Infinity || days < age(detail.times[0]));
  // It opens on the metric at fault, and far enough back to show where the trouble began.
  let key = [...series.worse, ...series.overrun].find((name) => name in METRICS) ?? "median_ms";
  let [days] = ranges.find(([days]) => days >= Math.max(90, 1.2 * age(series.since ?? series.last)));
  const redraw = () => {
    const [[name, unit], { columns }] = [METRICS[key], detail];
    const band = key === "median_ms" ? [columns.low_ms, columns.high_ms] : null;
    draw({ name, unit, values: columns[key], band }, days);
    keys.replaceChildren(...legend(chart));
  };
  const measured = Object.keys(METRICS).filter((name) => name in detail.columns);
  const metrics = measured.map((name) => [name, METRICS[name][0]]);
  const controls = bar(
    choices("Metric", metrics, key, (value) => redraw((key = value))),
    ranges.length > 1 && choices("Time range", ranges, days, (value) => redraw((days = value))),
  );
  return [card(controls, chart, keys), redraw];
}

function kernelTable({ before, after, rows, interleaved }) {
  const identity = (name, sources) =>
    cell("name", html("code", {}, name), html("small", {}, sources.join(", ")));
  const first = ["Kernel and source nodes", ""];
  if (!before && !interleaved) {
    const row = ([name, sources, , ms]) =>
      html("tr", {}, identity(name, sources), cell("number", amount(ms, "ms")));
    const caption = html("p", { class: "faint caption" }, `${runName(after)}, with nothing to compare it to.`);
    return [caption, ...shortTable([first, ["Time", "number"]], rows, row, 6)];
  }
  const total = (side) => rows.reduce((sum, row) => sum + row[side], 0);
  // Bars stay short unless a kernel moved by a real share of the whole.
  const widest = Math.max(Math.abs(rows[0][3] - rows[0][2]), total(2) * 0.05);
  const digits = Math.min(6, Math.max(0, 2 - Math.floor(Math.log10(widest))));
  const row = ([name, sources, old, now]) => {
    const colour = Math.abs(now - old) < total(2) * 0.005 ? "plain" : now > old ? "bad" : "good";
    const length = html("i", { class: colour });
    length.style.width = `${(100 * Math.abs(now - old)) / widest}%`;
    const halves = [now < old, now > old].map((isHere) => html("span", {}, isHere && length));
    const style = colour === "plain" ? "number" : `number toned ${colour}`;
    return html(
      "tr",
      {},
      identity(name, sources),
      cell("number wide", amount(old || null, "ms")),
      cell("number wide", amount(now || null, "ms")),
      cell(style, signed(now - old, `${Math.abs(now - old).toFixed(digits)} ms`)),
      cell(style, old && now ? percent(now / old - 1) : now ? "added" : old ? "removed" : "–"),
      cell("roomy", html("div", { class: "share" }, halves)),
    );
  };
  const columns = [
    first,
    ["Last good", "number wide"],
    ["This run", "number wide"],
    ["Difference", "number"],
    ["Change", "number"],
    ["Faster or slower", "roomy gauge"],
  ];
  const caption = interleaved
    ? `${runName(after)}: the kernels that slowed most, timed in turns with the last good package.`
    : `${runName(after)} against the last good run, ${runName(before)}. ` +
      `All kernels: ${amount(total(2), "ms")} → ${amount(total(3), "ms")}.`;
  return [html("p", { class: "faint caption" }, caption), ...shortTable(columns, rows, row, 6)];
}

function kernelCard({ kernels }) {
  const title = html("h3", {}, "Kernels");
  if (!kernels.length) return card(bar(title, html("span", { class: "faint" }, "None were timed.")));
  const body = html("div", { id: "kernels" }, kernelTable(kernels[0]));
  const name = ({ latest, after, interleaved }) =>
    (latest ? "Latest run" : `Regression of ${day(after[0])}`) + (interleaved ? ", in turns" : "");
  const options = kernels.map((each) => html("option", {}, name(each)));
  const onchange = ({ target }) =>
    body.replaceChildren(...kernelTable(kernels[target.selectedIndex]));
  const choice = html("select", { "aria-label": "Run to compare", onchange }, options);
  return card(bar(title, kernels.length > 1 && choice), body);
}

function eventCard(detail) {
  const row = ([run, kind, text]) =>
    html(
      "tr",
      {},
      cell("date", day(detail.times[run])),
      cell("", badge(kind)),
      cell("name wide", detail.labels[run]),
      cell("name", text),
    );
  const columns = [["Date", ""], ["Event", ""], ["Label", "wide"], ["Detail", ""]];
  const table = shortTable(columns, [...detail.events].sort(([a], [b]) => b - a), row, 8);
  return card(bar(html("h3", {}, "Events")), html("div", { id: "events" }, table));
}

// Returns a function that redraws what depends on the window's width.
function showSeries(series, runs) {
  const detail = stored(`series-${series.number}`);
  detail.times = detail.runs.map((id) => runs[id][0]);
  detail.labels = detail.runs.map((id) => runs[id][1]);
  const [trend, redraw] = trendCard(series, detail);
  const title = html("h2", { tabindex: -1 }, series.case, html("span", { class: "faint" }, ` on ${series.device}`));
  byId("series").replaceChildren(
    html("a", { href: "#" }, "← All series"),
    html("div", { class: "bar title" }, title, badge(series.state)),
    stateCard(series, detail),
    trend,
    kernelCard(detail),
    ...(detail.events.length ? [eventCard(detail)] : []),
  );
  redraw();
  title.focus({ preventScroll: true });
  return redraw;
}

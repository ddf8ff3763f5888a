// One result: its chart and its table. What users wrote reaches the page only as text.
"use strict";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const count = (number) => number.toLocaleString("en");
const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// The chart library reads its labels as markup, and its hover templates as patterns.
const label = (text) => text.slice(0, 60).replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);

function traces(chart, colour) {
  return chart.series.flatMap((series, place) => {
    const shared = { name: label(series.key || chart.y_name), legendgroup: place };
    const color = colour(series.key);
    if (chart.kind === "bars") {
      const marker = { color, opacity: series.open.map((open) => (open ? 0.45 : 1)) };
      const [x, y, customdata] = [series.y, series.x.map((_, row) => row), series.x.map(label)];
      return [{ type: "bar", orientation: "h", x, y, customdata, marker, hovertemplate: "%{customdata}: %{x}<extra></extra>" }];
    }
    if (chart.kind === "points") {
      const marker = { color, size: 6, opacity: 0.6, symbol: series.open.map((open) => (open ? "circle-open" : "circle")) };
      return [{ ...shared, mode: "markers", x: series.x.map((x) => x && Number(x)), y: series.y, marker }];
    }
    const firstOpen = series.open.includes(true) ? series.open.indexOf(true) : series.x.length;
    const part = (from, to) => ({ ...shared, x: series.x.slice(from, to), y: series.y.slice(from, to) });
    const from = Math.max(firstOpen - 1, 0);
    const size = series.open.slice(from).map((open) => (open ? 8 : 0));
    return [
      { ...part(0, firstOpen), mode: firstOpen < 40 ? "lines+markers" : "lines", line: { color, width: 2 }, marker: { size: 5 }, showlegend: firstOpen > 0 },
      { ...part(from), mode: "lines+markers", line: { color, width: 2, dash: "dot" }, marker: { size, symbol: "circle-open", opacity: 1, line: { width: 2 } }, showlegend: firstOpen === 0 },
    ];
  });
}

function layout(chart) {
  const axis = (more) => ({ gridcolor: token("--rule"), zerolinecolor: token("--rule"), automargin: true, ...more });
  const titled = (name, more) => axis({ title: { text: label(name), standoff: 8 }, ...more });
  const bars = chart.kind === "bars" && chart.series.length ? chart.series[0].x : [];
  const axes = {
    lines: { xaxis: axis({ type: "date", showgrid: false }), yaxis: titled(chart.y_name, { rangemode: "tozero" }) },
    points: { xaxis: titled(chart.x_name), yaxis: titled(chart.y_name) },
    bars: {
      xaxis: titled(chart.y_name),
      yaxis: axis({ tickvals: bars.map((_, row) => row), ticktext: bars.map((key) => label(key.slice(0, 28)) + " "), autorange: "reversed", showgrid: false, zeroline: false }),
    },
  };
  return {
    ...axes[chart.kind],
    uirevision: chart.y_name,
    showlegend: chart.series.some((series) => series.key),
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: token("--font"), color: token("--quiet"), size: 12 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
  };
}

class ResultPanel {
  constructor(title) {
    this.colours = new Map();
    this.tools = element("div", "tools");
    this.measure = element("select");
    this.measure.ariaLabel = "Value to chart";
    this.measure.onchange = () => this.draw();
    this.tools.append(this.measure);
    this.heading = element("h2", "", title);
    this.chart = element("div", "chart");
    this.chart.role = "img";
    this.table = element("div", "scroll");
    Object.assign(this.table, { tabIndex: 0, role: "region", ariaLabel: `Rows of ${title}` });
    this.note = element("p", "note");
    const body = element("div", "result", this.chart, element("div", "rows", this.table));
    this.root = element("section", "card", element("header", "", this.heading, this.tools), body, this.note);
    new ResizeObserver(() => this.draw()).observe(this.chart);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  show(view) {
    this.view = view;
    if (this.measure.length !== view.charts.length) {
      this.measure.replaceChildren(...view.charts.map((chart) => new Option(chart.y_name)));
    }
    this.measure.hidden = view.charts.length < 2;
    const align = (column) => (view.columns[column].is_number ? "number" : "");
    const cell = (text, column) => (text === null ? element("td", `${align(column)} null`, "NULL") : element("td", align(column), text));
    const rows = element("tbody");
    view.open.forEach((open, row) => {
      const cells = view.cells.map((texts, column) => cell(texts[row], column));
      if (open) cells[0].append(element("span", "tag", "open"));
      rows.append(element("tr", open ? "open" : "", ...cells));
    });
    const names = view.columns.map((column, place) => element("th", align(place), column.name));
    this.table.replaceChildren(element("table", "", element("thead", "", element("tr", "", ...names)), rows));
    this.draw();
  }

  draw() {
    const { view } = this;
    if (!view) return;
    const chart = view.charts[this.measure.selectedIndex];
    const shown = view.open.length < view.total ? `${count(view.open.length)} of ` : "";
    const notes = [`${shown}${view.is_partial ? "the latest " : ""}${count(view.total)} ${view.total === 1 ? "row" : "rows"}`];
    if (view.open.includes(true)) notes.push("open windows can still change");
    if (chart?.is_partial) notes.push(`the chart has the ${chart.kind === "bars" ? "largest" : "latest and largest"}`);
    this.note.textContent = notes.join(" · ");
    this.chart.hidden = !chart;
    if (!chart) return;
    this.chart.ariaLabel = `Chart of ${chart.y_name} by ${chart.x_name}`;
    // A key keeps its colour while others come and go.
    if (this.colours.size > 100) this.colours.clear();
    const colour = (key) => {
      if (!this.colours.has(key)) this.colours.set(key, this.colours.size % 10);
      return token(`--series-${this.colours.get(key)}`);
    };
    Plotly.react(this.chart, traces(chart, colour), { ...layout(chart), width: this.chart.clientWidth, height: this.chart.clientHeight }, { displayModeBar: false });
  }
}

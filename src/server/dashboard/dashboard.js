// Asks for the status twice a second, and for a query's rows when they have changed.
"use strict";

const POLL_MS = 500;

const accessToken = new URLSearchParams(location.search).get("token");

// The page may have been opened with a login in its address, which a request may not repeat.
function address(path) {
  const url = new URL(location.origin + location.pathname + path);
  if (accessToken) url.searchParams.set("token", accessToken);
  return url.href;
}

async function ask(path) {
  const response = await fetch(address(path));
  if (!response.ok) throw Object.assign(new Error(await response.text()), { isRefusal: [401, 403].includes(response.status) });
  return response.json();
}

function scaled(amount, units) {
  const [size, unit] = units.findLast(([size]) => Math.abs(amount) >= size) ?? units[0];
  return `${(amount / size).toLocaleString("en", { maximumSignificantDigits: 3 })}${unit}`;
}

const short = (amount) => scaled(amount, [[1, ""], [1e3, " k"], [1e6, " M"], [1e9, " G"]]);
const bytes = (amount) => scaled(amount, [[1, " B"], [1e3, " kB"], [1e6, " MB"], [1e9, " GB"]]);
const lasting = (ms) => scaled(ms, [[1, " ms"], [1e3, " s"], [6e4, " min"], [36e5, " h"], [864e5, " days"], [315576e5, " years"]]);
const instant = (micros) => new Date(micros / 1e3).toJSON()?.slice(0, 19).replace("T", " ") ?? "the end of time";

function table(names, rows, numbers = []) {
  const cells = (tag, texts) => element("tr", "", ...texts.map((text, place) => element(tag, numbers.includes(place) ? "number" : "", text)));
  return element("table", "", element("thead", "", cells("th", names)), element("tbody", "", ...rows.map((row) => cells("td", row))));
}

function fold(title, ...children) {
  const content = Object.assign(element("div", "scroll"), { tabIndex: 0, role: "region", ariaLabel: title });
  return { content, root: element("details", "", element("summary", "", title), content, ...children) };
}

class JobPanel {
  constructor() {
    this.history = [];
    this.figures = element("dl", "figures");
    this.rejects = fold("Latest late and bad rows");
    this.root = element("section", "card", this.figures, this.rejects.root);
  }

  update(job, now) {
    const { summary, state, checkpoint } = job;
    this.root.ariaLabel = `Job ${job.name}`;
    this.history = [...this.history.filter((old) => job.at - old.at < 3e6), job];
    const [first] = this.history;
    const rate = job.at > first.at ? short(Math.round((summary.rows_read - first.summary.rows_read) / ((job.at - first.at) / 1e6))) : "–";
    const figure = (name, value, detail, alarm) => element("div", "", element("dt", "", name), element("dd", alarm ? "alarm" : "", value, element("small", "", detail)));
    const clocks = job.streams.filter((stream) => stream.watermark !== null || stream.slowest_input).map((stream) => {
      const input = stream.slowest_input ? `, held by ${stream.slowest_input}` : "";
      const [lag, mark] = stream.watermark === null ? ["–", "no watermark yet"] : [lasting((now - stream.watermark) / 1e3), `watermark ${instant(stream.watermark)} UTC`];
      return figure(`Lag of ${stream.name}`, lag, mark + input);
    });
    const { p50, p99, max } = summary.latency_ms;
    const waited = (now - job.at) / 1e3;
    this.figures.replaceChildren(
      waited > 3e3 ? figure("Held up for", lasting(waited), "by its output, or a long step", true) : figure("Rows a second", rate, `${count(summary.rows_read)} read from ${job.streams.map((stream) => stream.name).join(", ")}`),
      figure("Latency, p99", lasting(p99), `median ${lasting(p50)}, longest ${lasting(max)}, of ${count(summary.batches)} micro-batches`),
      ...clocks,
      figure("State in memory", bytes(state.memory_bytes), `${bytes(state.disk_bytes)} on disk`),
      ...(checkpoint ? [
        figure("Checkpoint age", lasting(Math.max(now - checkpoint.at, 0) / 1e3), `at ${instant(checkpoint.at)} UTC`),
        figure("Checkpoint size", bytes(checkpoint.total_bytes), `${bytes(checkpoint.written_bytes)} written in ${lasting(checkpoint.seconds * 1e3)}`),
      ] : [figure("Checkpoint age", "–", "no checkpoint")]),
      figure("Late and bad rows", count(summary.rows_late + summary.rows_bad), `${count(summary.rows_late)} late, ${count(summary.rows_bad)} bad`, job.rejects.length),
    );
    this.rejects.root.hidden = !job.rejects.length;
    const rows = job.rejects.map(({ kind, source, line, reason, raw }) => [kind, line ? `${source}:${line}` : source, reason, raw]);
    this.rejects.content.replaceChildren(table(["Kind", "Place", "Cause", "Row"], rows));
  }
}

// From the sources down, as the rows go.
function steps(step, depth = 0) {
  const rowsIn = step.inputs.length ? count(step.inputs.reduce((sum, input) => sum + input.rows, 0)) : "";
  const own = [count(step.rows), ...(step.state ? [step.state.memory_bytes, step.state.disk_bytes].map(bytes) : ["", ""])];
  const before = step.inputs.flatMap((input) => steps(input, depth + (step.inputs.length > 1)));
  return [...before, [`${"    ".repeat(depth)}${step.inputs.length ? "↳ " : ""}${step.what}`, rowsIn, ...own]];
}

class QueryPanel extends ResultPanel {
  constructor(id, query) {
    super(query.title);
    this.path = `queries/${id}`;
    this.ended = element("span", "tag", "ended");
    this.heading.append(this.ended);
    this.filter = Object.assign(element("input"), { type: "search", placeholder: "Filter by key", ariaLabel: "Filter by key", oninput: () => this.refresh() });
    this.download = Object.assign(element("a", "", "Download CSV"), { download: `${query.title.replace(/\W+/g, "-")}.csv` });
    this.tools.append(this.filter, this.download);
    this.pipeline = fold("Pipeline", element("pre", "", query.sql));
    this.pipeline.root.open = document.querySelector("#queries > *") === null;
    this.root.append(this.pipeline.root);
  }

  update(query) {
    this.version = query.version;
    this.ended.hidden = query.is_running;
    this.ended.textContent = query.failure ? `failed, so its rows are out of date: ${query.failure}` : "ended";
    this.download.hidden = Boolean(query.failure);
    this.pipeline.root.hidden = !query.sql;
    if (query.pipeline) this.pipeline.content.replaceChildren(table(["Step", "Rows in", "Rows out", "State in memory", "On disk"], steps(query.pipeline), [1, 2, 3, 4]));
    this.refresh();
  }

  // One request at a time, so that a large result is not asked for faster than it comes.
  async refresh() {
    const search = `?key=${encodeURIComponent(this.filter.value)}`;
    const wanted = this.version + search;
    if (this.busy || this.shown === wanted) return;
    this.busy = true;
    this.download.href = address(`${this.path}/rows.csv${search}`);
    try {
      this.show(await ask(this.path + search));
      this.shown = wanted;
    } catch (error) {
      this.note.textContent = error.message;
    }
    this.busy = false;
  }
}

function panels(container, make) {
  const known = new Map();
  return (items, now) => {
    for (const [id, panel] of known) {
      if (!items.some(([own]) => own === id) && known.delete(id)) panel.root.remove();
    }
    for (const [id, item] of items) {
      if (!known.has(id)) container.append(known.set(id, make(id, item)).get(id).root);
      known.get(id).update(item, now);
    }
  };
}

const showJobs = panels(document.getElementById("jobs"), () => new JobPanel());
const showQueries = panels(document.getElementById("queries"), (id, query) => new QueryPanel(id, query));

function say(text, className = "") {
  const state = document.getElementById("state");
  if (state.textContent !== text) Object.assign(state, { textContent: text, className });
}

async function poll() {
  try {
    if (!document.hidden) {
      const { now, jobs, queries } = await ask("status");
      showJobs(jobs, now);
      showQueries(queries);
      const failed = queries.find(([, query]) => query.failure);
      if (failed) say(`the view ${failed[1].title} has failed`, "lost");
      else say(queries.some(([, query]) => query.is_running) ? "live" : "no stream is running");
    }
  } catch (error) {
    if (error.isRefusal) {
      showJobs([]);
      showQueries([]);
    }
    say(error.isRefusal ? error.message : "weir does not answer; this is what it last showed", "lost");
  }
  setTimeout(poll, POLL_MS);
}

poll();

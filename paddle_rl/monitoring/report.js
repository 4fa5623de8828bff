"use strict";
// Everything from a run enters the page as a text node, never as markup.
const runs = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f6fde", "#e8833a", "#1f9e6e", "#d64563", "#8a63d2", "#1ba3b8", "#b39b1c", "#8b6f5c", "#d873c4"];
const DASHES = ["", "5 3", "2 2", "8 3 2 3"];
const allKeys = [...new Set(runs.flatMap((run) => Object.keys(run.series)))];
const charted = new Set();
const several = runs.length > 1;

const colour = (index) => COLOURS[index % COLOURS.length];
const percent = (value) => `${+(value * 100).toFixed(1)}%`;
const natural = (a, b) => a.localeCompare(b, "en", { numeric: true });
const matching = (pattern) => allKeys.filter((key) => pattern.test(key)).sort(natural);

function number(value) {
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (shade) => html("span", { class: "swatch", style: `background:${shade}` });
const cells = (tag, values) => values.map((value) => html(tag, {}, value));

// Charts

function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low) / 4, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function linesOf(keys, label) {
  const present = keys.filter((key) => allKeys.includes(key));
  present.forEach((key) => charted.add(key));
  return runs.flatMap((run, runIndex) =>
    present.flatMap((key, keyIndex) => {
      if (!run.series[key]) return [];
      // Runs differ by colour, unless a chart has more keys than there are dashes to tell them apart.
      const byRun = several && present.length <= DASHES.length;
      const name = [several && run.name, (!several || present.length > 1) && label(key)].filter(Boolean).join(": ");
      const [shade, dash] = byRun ? [runIndex, keyIndex] : [keyIndex, runIndex];
      return [{ name, points: run.series[key], colour: colour(shade), dash: DASHES[dash % DASHES.length] }];
    }),
  );
}

function chart(title, keys, { format = number, label = (key) => key } = {}) {
  const lines = linesOf(keys, label);
  if (!lines.length) return null;
  const [left, right, top, bottom] = [44, 282, 8, 132];
  const values = lines.flatMap((line) => line.points.map((point) => point[1]));
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (format === percent) [low, high] = [0, high || 1];
  // A nearly flat curve should look flat.
  if (high - low <= Math.abs(high) / 20) [low, high] = [Math.min(0, low), Math.max(0, high) || (low ? 0 : 1)];
  const levels = ticks(low, high);
  const lastStep = Math.max(1, ...runs.map((run) => run.steps));
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const cursor = svg("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  const plot = svg(
    "svg",
    { viewBox: "0 0 290 150", role: "img", "aria-label": title },
    levels.map((value) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, format(value)),
    ]),
    ticks(0, lastStep, 1)
      .filter((step) => step <= lastStep)
      .map((step) => svg("text", { x: x(step), y: 146, "text-anchor": "middle" }, number(step))),
    runs.flatMap((run) => run.codeChanges).map((step) => svg("line", { class: "mark", x1: x(step), x2: x(step), y1: top, y2: bottom })),
    lines.map((line) => stroke(line, line.points.map(([step, value]) => [x(step), y(value)]))),
    cursor,
  );
  const legend = html("div", { class: "legend" });
  const readOut = (step) => legend.replaceChildren(...lines.map((line) => legendEntry(line, step, format)));
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const place = Math.min(right, Math.max(left, ((event.clientX - box.left) * 290) / box.width));
    fill(cursor, { x1: place, x2: place, visibility: "visible" }, []);
    readOut(((place - left) * lastStep) / (right - left));
  });
  plot.addEventListener("pointerleave", () => {
    cursor.setAttribute("visibility", "hidden");
    readOut(null);
  });
  readOut(null);
  return html("div", { class: "card chart" }, html("h3", {}, title), plot, legend);
}

function stroke(line, places) {
  const points = places.map((place) => place.map((value) => value.toFixed(1))).join(" ");
  const style = { fill: "none", stroke: line.colour, "stroke-width": 1.6, "stroke-dasharray": line.dash };
  const dots = places.length <= 12 ? places.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.4, fill: line.colour })) : [];
  return [svg("polyline", { points, "stroke-linejoin": "round", ...style }), dots];
}

function legendEntry(line, step, format) {
  const nearer = (a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a);
  const point = step === null ? line.points.at(-1) : line.points.reduce(nearer);
  const mark = svg(
    "svg",
    { viewBox: "0 0 16 8", style: "display:inline;width:16px;margin-right:4px" },
    svg("path", { d: "M0 4H16", stroke: line.colour, "stroke-width": 2.5, "stroke-dasharray": line.dash }),
  );
  return html("span", {}, mark, `${line.name} `, html("b", {}, format(point[1])), step !== null && ` at ${point[0]}`);
}

function setName(key) {
  const parts = key.split("/");
  if (parts[0] !== "eval") return "training";
  return parts.length > 2 && parts[1] !== "level" ? parts[1] : "held-out";
}

function mainCharts() {
  const bySet = (name) => [`reward/${name}`, ...matching(new RegExp(`^eval/([^/]+/)?${name}$`))];
  const last = (key) => key.split("/").at(-1).replaceAll("_", " ");
  const levelOf = (key) => key.replace(/^.*?\/level\/(.*)\/\w+$/, "level $1");
  const sourceOf = (key) => key.split("/")[2];
  const levelled = [...new Set(matching(/\/level\/.*\/accuracy$/).map((key) => key.split("/level/")[0]))];
  return [
    chart("Reward", bySet("mean"), { label: setName }),
    chart("Accuracy", ["accuracy", ...bySet("accuracy")], { format: percent, label: setName }),
    chart("Loss", ["loss", ...matching(/^eval\/([^/]+\/)?loss$/)], { label: setName }),
    chart("Reward parts", matching(/^reward\/parts\//), { label: last }),
    levelled.map((prefix) =>
      chart(
        `Accuracy per level, ${setName(`${prefix}/level`)}`,
        matching(/\/accuracy$/).filter((key) => key.startsWith(`${prefix}/level/`)),
        { format: percent, label: levelOf },
      ),
    ),
    chart("Reward per source", matching(/^reward\/source\/[^/]+\/mean$/), { label: sourceOf }),
    chart("Accuracy per source", matching(/^reward\/source\/[^/]+\/accuracy$/), { format: percent, label: sourceOf }),
    chart("Log-probability, per token", ["chosen_logprob", "rejected_logprob"], { label: (key) => key.split("_")[0] }),
    chart("Margin", ["margin", ...matching(/^eval\/([^/]+\/)?margin$/)], { label: setName }),
    chart("Divergence from the teacher", ["distill/kl"], { label: () => "nats a token" }),
    chart("Curriculum mix", matching(/^curriculum\//), { format: percent, label: (key) => `level ${key.slice(11)}` }),
    chart("KL from the reference", ["policy/kl"], { label: () => "nats a token" }),
    chart("Entropy", ["policy/entropy"], { label: () => "nats a token" }),
    chart("Turns and calls", matching(/^agent\/(turns|tool_calls|malformed_calls|tool_errors|retries)$/)),
    chart("How episodes ended", matching(/^agent\/ended\//)),
    chart("Response length", ["response/length", ...matching(/^eval\/([^/]+\/)?length$/)], { label: setName }),
    chart("Signal and cut-off responses", ["reward/signal_groups", "response/truncated"], {
      format: percent,
      label: (key) => (key.startsWith("reward") ? "groups with a signal" : "cut off"),
    }),
    chart("Staleness, in steps", matching(/^importance\/ratio$/).length ? matching(/^rollout\/.*staleness$/) : []),
    chart("Masked and capped tokens", matching(/^importance\/(masked|capped)$/), { format: percent }),
    chart("Idle seconds", matching(/^time\/.*_idle$/)),
    chart("Well-formed responses", bySet("format_rate"), { format: percent, label: setName }),
    chart("Gradient norm", ["grad_norm", "critic/grad_norm"], { label: (key) => (key[0] === "c" ? "critic" : "actor") }),
  ];
}

// Sections

function summary() {
  const change = (key, format) => (run) => {
    const points = run.series[key];
    return points && [...new Set([points[0], points.at(-1)])].map((point) => format(point[1])).join(" → ");
  };
  const trend = (key) => (run) => run.ends[key]?.map(number).join(" → ");
  const columns = [
    ["Run", (run) => several && [swatch(colour(runs.indexOf(run))), run.name]],
    ["Steps", (run) => (run.steps < run.totalSteps ? `${run.steps} of ${run.totalSteps}` : `${run.steps}`)],
    ...matching(/^eval\/([^/]+\/)?accuracy$/).map((key) => [`Accuracy, ${setName(key)}`, change(key, percent)]),
    ["Training reward, first and last tenth", trend("reward/mean")],
    ["Loss, first and last tenth", trend("loss")],
    ["Training time", (run) => run.totals["time/step"] && duration(run.totals["time/step"])],
    ["Tokens generated", (run) => run.totals["tokens/generated"] && number(run.totals["tokens/generated"])],
    ["Peak memory", (run) => Object.keys(run.peaks).length && `${number(Math.max(...Object.values(run.peaks)))} GiB`],
  ].filter(([, value]) => runs.some(value));
  const rows = runs.map((run) => html("tr", {}, cells("td", columns.map(([, value]) => value(run) || "–"))));
  const header = html("tr", {}, cells("th", columns.map(([title]) => title)));
  return html("div", { id: "summary", class: "card scroll" }, html("table", {}, header, rows));
}

function findings() {
  const cards = runs.flatMap((run) =>
    run.findings.map(({ when, finding, remedy }) =>
      html(
        "div",
        { class: "card finding" },
        html("span", { class: "muted" }, `${several ? `${run.name}, ${when.toLowerCase()}` : when}: `),
        html("b", {}, finding),
        ` ${remedy}`,
      ),
    ),
  );
  return cards.length ? [html("h2", {}, "Diagnosis"), html("div", { class: "stack" }, cards)] : [];
}

function timeSpent(run) {
  const phases = allKeys.filter((key) => key.startsWith("time/") && !/step$|_idle$/.test(key));
  const spent = phases.map((key, index) => [key.slice(5), run.totals[key], colour(index)]).filter((one) => one[1]);
  spent.sort((a, b) => b[1] - a[1]);
  const total = spent.reduce((sum, one) => sum + one[1], 0);
  if (!total) return null;
  const pieces = spent.map(([name, time, shade]) =>
    html("div", { title: name, style: `flex:${time / total};background:${shade}` }),
  );
  const entries = spent.map(([name, time, shade]) => {
    const text = [`${name.replaceAll("_", " ")} `, html("b", {}, percent(time / total)), ` ${duration(time)}`];
    return html("span", {}, swatch(shade), text);
  });
  const parts = [html("div", { class: "bar" }, pieces), html("div", { class: "legend" }, entries)];
  return html("div", { class: "card time" }, several && html("h3", {}, run.name), parts);
}

function speechView(speech) {
  const text = html("pre", speech.is_sampled ? {} : { class: "muted" }, speech.text);
  return html("div", { class: "speech" }, html("small", {}, speech.speaker), text);
}

function responseCard(response, showStep) {
  const verdict = { true: "right", false: "wrong" }[response.correct] ?? "";
  const parts = Object.entries(response.parts ?? {});
  const notes = [
    verdict,
    response.tokens && `${response.tokens} tokens`,
    response.finish === "length" && "cut off",
    ...(parts.length > 1 ? parts.map(([name, value]) => `${name} ${value === null ? "–" : number(value)}`) : []),
    response.ending && `ended by ${response.ending}`,
    response.error,
  ];
  const reward = response.reward === null ? "unscored" : `reward ${number(response.reward)}`;
  return html(
    "div",
    { class: `card response ${verdict}` },
    html("b", {}, showStep && `Step ${response.step}: `, reward, " "),
    html("small", {}, notes.filter(Boolean).join(" · ")),
    response.speeches ? response.speeches.map(speechView) : html("pre", {}, response.text),
  );
}

function groupView(group, heldOut) {
  const about = [!heldOut && `Step ${group.step}`, group.level && `level ${group.level}`].filter(Boolean).join(", ");
  const order = heldOut ? () => 0 : (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0;
  const cards = [...group.responses].sort(order).map((response) => responseCard(response, heldOut));
  const prompt = html(
    "div",
    { class: "card" },
    html("small", {}, about),
    html("pre", {}, group.question ?? group.prompt),
    group.label && html("pre", { class: "muted" }, `Label: ${group.label}`),
    html("details", {}, html("summary", {}, "As the model saw it"), html("pre", {}, group.prompt)),
  );
  return [prompt, html("div", { class: "grid" }, cards)];
}

function sampleBrowser() {
  const sets = runs.flatMap((run) => {
    const heldOut = Object.entries(run.evaluations).map(([name, groups]) => [`${name || "held-out"}, first and last`, groups]);
    return [["training", run.samples], ...heldOut]
      .map(([name, groups], index) => ({ name: several ? `${run.name}: ${name}` : name, groups, heldOut: index > 0 }))
      .filter((set) => set.groups.length);
  });
  if (!sets.length) return [];
  const choice = html("select", { "aria-label": "Samples" }, sets.map((set) => html("option", {}, set.name)));
  const search = html("input", { type: "search", placeholder: "Search the text", "aria-label": "Search" });
  const slider = html("input", { type: "range", min: 0, value: 0, "aria-label": "Group" });
  const [back, forward] = [html("button", {}, "Previous"), html("button", {}, "Next")];
  const [position, view] = [html("span", { class: "muted" }), html("div", { id: "group", class: "stack" })];
  const show = (move = 0) => {
    const set = sets[choice.selectedIndex];
    const holds = (text) => (text ?? "").toLowerCase().includes(search.value.toLowerCase());
    const groups = set.groups.filter((group) => holds(group.prompt) || group.responses.some((one) => holds(one.text)));
    slider.max = Math.max(0, groups.length - 1);
    slider.value = +slider.value + move;
    position.textContent = groups.length ? `${+slider.value + 1} of ${groups.length}` : "Nothing matches";
    view.replaceChildren(...(groups.length ? groupView(groups[+slider.value], set.heldOut) : []));
  };
  for (const control of [choice, search, slider]) control.addEventListener("input", () => show());
  back.addEventListener("click", () => show(-1));
  forward.addEventListener("click", () => show(1));
  // A group teaches something only if its rewards differ, so open on the latest such one.
  show(Math.max(0, sets[0].groups.findLastIndex((group) => new Set(group.responses.map((one) => one.reward)).size > 1)));
  const controls = html("div", { class: "controls" }, choice, search, back, slider, forward, position);
  return [html("h2", {}, "Samples"), html("div", { class: "stack" }, controls, view)];
}

function otherCharts() {
  const grid = html("div", { class: "grid" });
  const section = html("details", {}, html("summary", {}, "All other metrics"), grid);
  const keys = allKeys.filter((key) => !charted.has(key)).sort(natural);
  const draw = () => grid.append(...keys.map((key) => chart(key, [key], { label: () => "last" })));
  section.addEventListener("toggle", draw, { once: true });
  return keys.length ? section : null;
}

function settings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differs = (key) => runs.some((run) => run.settings[key] !== runs[0].settings[key]);
  const rows = keys
    .sort((a, b) => differs(b) - differs(a))
    .map((key) => {
      const values = [key, ...runs.map((run) => run.settings[key] ?? "–")];
      return html("tr", { class: differs(key) ? "differs" : "" }, cells("td", values));
    });
  const header = several && html("tr", {}, cells("th", ["", ...runs.map((run) => run.name)]));
  const table = html("div", { id: "settings", class: "card scroll" }, html("table", {}, header, rows));
  return keys.length ? html("details", {}, html("summary", {}, several ? "Settings, differences first" : "Settings"), table) : null;
}

const title = runs.map((run) => run.name).join(", ");
const times = runs.map(timeSpent).filter(Boolean);
document.title = `${title} · Paddle RL`;
fill(document.querySelector("main"), {}, [
  html("h1", {}, title),
  summary(),
  findings(),
  html("h2", {}, "Learning, by step"),
  html("div", { class: "grid" }, mainCharts()),
  times.length > 0 && [html("h2", {}, "Where the time went"), html("div", { class: "stack" }, times)],
  sampleBrowser(),
  otherCharts(),
  settings(),
]);

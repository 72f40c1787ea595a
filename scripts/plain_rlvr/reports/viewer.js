"use strict";
// Shows the data that viewer.py chose. A run's text enters the page only as text nodes and plain values.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const steps = Object.keys(run.steps).map(Number);
const USUAL_CURVES = [
  /^train\/accuracy$/,
  /^eval\/.*\/avg@\d+$/,
  /^(train\/response_length|policy\/entropy|policy\/clip_fraction|critic\/explained_variance)$/,
];
const FILTERS = {
  all: () => true,
  right: (response) => response.is_right,
  wrong: (response) => !response.is_right,
  truncated: (response) => response.truncated,
  failed: (response) => ["error", "timeout"].includes(response.status),
  discarded: (response) => response.discarded,
};
const curves = new Set(USUAL_CURVES.flatMap((usual) => Object.keys(run.curves).filter((name) => usual.test(name))));
let groupPlace = 0;
let currentToken = null;

// Control characters, direction overrides and lone surrogates would hide or reorder text, so they are spelled out.
function printable(text) {
  const hidden = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;
  return String(text).replace(hidden, (x) => "\\u" + x.charCodeAt(0).toString(16).padStart(4, "0"));
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (child instanceof Node ? child : printable(child))));
  return node;
}

function setOptions(id, values, label = (value) => value) {
  const chosen = byId(id).value;
  byId(id).replaceChildren(...values.map((value) => element("option", { value }, label(value))));
  if (values.includes(chosen)) byId(id).value = chosen;
}

const chosenStep = () => Number(byId("step").value);
const query = () => byId("search").value.toLowerCase();
const rounded = (value) => Number(value.toPrecision(3));

// ---- Curves ----

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function drawCurve(name) {
  const [width, left, right, top, bottom] = [240, 58, 234, 8, 68];
  const points = run.curves[name];
  const values = points.map(([, value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (step) => left + ((right - left) * (step - steps[0])) / (steps.at(-1) - steps[0] || 1);
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low || 1);
  const corners = points.map(([step, value]) => `${x(step)},${y(value)}`);
  const ticks = steps.filter((step) => run.steps[step].has_rollouts).map((step) => `M${x(step)},${bottom + 4}v4`);
  const label = (text, x, y) => shape("text", { x, y, "text-anchor": "end" }, text);
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${width} 92`, role: "img", "aria-label": printable(name) },
    shape("path", { class: "axis", d: `M${left},${bottom + 4}H${right}${ticks.join("")}` }),
    shape("path", { class: "cursor", d: `M${x(chosenStep())},${top - 4}V${bottom + 4}` }),
    shape("path", { class: "curve", d: `M${corners.join("L")}` }),
    shape("path", { class: "points", d: points.length < 30 ? `M${corners.join("h0M")}h0` : "" }),
    label(rounded(high), left - 5, y(high) + 3),
    label(high > low ? rounded(low) : "", left - 5, bottom + 3),
    label(steps[0], left + 3, 86),
    label(`step ${steps.at(-1)}`, right + 3, 86),
  );
  svg.onclick = (event) => {
    const box = svg.getBoundingClientRect();
    const distance = (step) => Math.abs(x(step) - ((event.clientX - box.left) * width) / box.width);
    byId("step").value = steps.reduce((best, step) => (distance(step) < distance(best) ? step : best));
    show();
  };
  const now = points.find(([step]) => step === chosenStep());
  return element("figure", {}, element("figcaption", {}, name, " ", element("b", {}, now?.[1] ?? "")), svg);
}

// ---- Colours ----

// One number for each token, or NaN. An annotation of the whole response holds for all of its tokens.
function colourValues(response) {
  const own = new Map(Object.entries(response.values)).get(byId("colour").value);
  const values = response.tokens.map((_, place) => Number(Array.isArray(own) ? own[place] : own));
  return byId("change").checked ? values.map((value, place) => value - values[place - 1]) : values;
}

// Draws the legend, and returns a function from a number to its colour. Outliers do not stretch the scale.
function colourScale(responses) {
  const sorted = Float64Array.from(responses.flatMap(colourValues).filter(Number.isFinite)).sort();
  const outliers = Math.floor(sorted.length / 200);
  let [low, high] = [sorted[outliers], sorted.at(-1 - outliers)];
  if (low === high) [low, high] = [sorted[0], sorted.at(-1)];
  const blank = low === high ? 0 : Math.min(Math.max(0, low), high);
  const reach = Math.max(high - blank, blank - low);
  const colour = (value) => {
    const percent = Math.round(100 * Math.min(1, Math.abs(value - blank) / reach));
    return percent ? `color-mix(in srgb, var(${value > blank ? "--above" : "--below"}) ${percent}%, transparent)` : "";
  };
  const isFlag = sorted.every((value) => value === 0 || value === 1);
  const stops = isFlag ? [0, 1] : [low, (low + blank) / 2, blank, (blank + high) / 2, high];
  const swatch = (value) => element("span", { style: `background: ${colour(value)}` }, rounded(value));
  byId("legend").replaceChildren(...(sorted.length ? [...new Set(stops)].map(swatch) : []));
  return colour;
}

// ---- Responses ----

function showToken(token) {
  currentToken?.classList.remove("current");
  currentToken = token;
  byId("tip").hidden = !token;
  if (!token) return;
  token.classList.add("current");
  const [tip, place, box] = [byId("tip"), token.place, token.getBoundingClientRect()];
  const values = Object.entries(token.parentNode.response.values);
  const lines = values.map(([name, own]) => `${name}: ${Array.isArray(own) ? own[place] : own}`);
  tip.replaceChildren(printable([`token ${place}: ${JSON.stringify(token.textContent)}`, ...lines].join("\n")));
  tip.style.left = `${Math.min(box.left, innerWidth - 280)}px`;
  const fitsBelow = box.bottom + 6 + tip.offsetHeight < innerHeight;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - 6 - tip.offsetHeight}px`;
}

function drawText(response, colour) {
  const text = element("pre", { tabIndex: 0, response });
  const [values, context, wanted] = [colourValues(response), new Map(response.context), query()];
  const lowered = response.tokens.map((token) => token.toLowerCase());
  const whole = lowered.join("");
  let [start, match] = [0, wanted ? whole.indexOf(wanted) : -1];
  const tokens = response.tokens.map((token, place) => {
    const span = element("span", { className: token === "\n" ? "token newline" : "token", place }, token);
    span.style.background = colour(values[place]);
    while (match >= 0 && match + wanted.length <= start) match = whole.indexOf(wanted, match + 1);
    start += lowered[place].length;
    if (match >= 0 && match < start) span.classList.add("found");
    return span;
  });
  for (let place = 0; place <= tokens.length; place++) {
    if (context.has(place)) text.append(element("span", { className: "context" }, context.get(place)));
    if (place < tokens.length) text.append(tokens[place]);
  }
  if (!Object.keys(response.values).length) return text; // a line of a log has no numbers for its tokens
  text.onmouseover = (event) => showToken(event.target.matches(".token") ? event.target : null);
  text.onmouseleave = text.onblur = () => showToken(null);
  text.onkeydown = (event) => {
    const place = currentToken?.parentNode === text ? currentToken.place : -1;
    const next = tokens[{ ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: tokens.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.scrollIntoView({ block: "nearest" });
    showToken(next);
  };
  return text;
}

function facts(response) {
  return [
    ["extracted", response.extracted],
    ["status", response.status === "ok" ? null : response.status],
    ["error", response.error || null],
    ...Object.entries(response.parts),
    ...Object.entries(response.values).filter(([, own]) => !Array.isArray(own)),
    ["turns", response.context.length ? response.context.filter(([after]) => after).length + 1 : null],
    ...response.tool_calls.map((call) => ["tool call", call]),
    ...response.tool_errors.map((error) => ["tool error", error]),
  ].filter(([, value]) => value !== null);
}

const mark = ({ is_right }) => element("span", { className: is_right ? "right" : "wrong" }, is_right ? "✓" : "✗");

function drawResponse(response, colour) {
  const states = ["truncated", "failed", "discarded"].filter((name) => FILTERS[name](response));
  const title = [...("step" in response ? [`step ${response.step}`] : []), `score ${response.score}`, ...states];
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element(
    "article",
    { className: response.discarded ? "discarded" : "" },
    element("h3", {}, mark(response), " ", title.join(" · ")),
    element("dl", {}, ...facts(response).map(entry)),
    drawText(response, colour),
  );
}

// ---- The page ----

// Of an evaluation problem's responses: the first, the newest at the chosen step, and the last.
function beforeAndAfter(group) {
  const all = group.responses;
  const shown = new Set([all[0], all.findLast((response) => response.step <= chosenStep()), all.at(-1)]);
  return { ...group, responses: all.filter((response) => shown.has(response)) };
}

function matching(group) {
  const texts = (x) => [group.prompt, group.answer, x.tokens.join(""), x.context.map(([, text]) => text), facts(x)];
  const isFound = (response) => !query() || texts(response).flat(2).join("\n").toLowerCase().includes(query());
  return { ...group, responses: group.responses.filter(FILTERS[byId("filter").value]).filter(isFound) };
}

function drawButton(group, place) {
  const note = group.responses.every(FILTERS.discarded) ? " discarded" : "";
  const title = element("div", {}, group.title, element("small", {}, note));
  const properties = { ariaCurrent: place === groupPlace, tabIndex: place === groupPlace ? 0 : -1 };
  return element("button", { ...properties, onclick: () => pickGroup(place) }, title, ...group.responses.map(mark));
}

function pickGroup(place) {
  show(place);
  byId("groups").children[groupPlace]?.focus();
}

function show(place = 0) {
  const isTraining = byId("source").value === "training";
  const step = run.steps[chosenStep()] ?? { groups: [], notes: [] };
  const all = isTraining ? step.groups : run.evaluation.map(beforeAndAfter);
  const groups = all.map(matching).filter((group) => group.responses.length);
  const responses = all.flatMap((group) => group.responses);
  const count = `${groups.flatMap((group) => group.responses).length} of ${responses.length} responses match.`;
  groupPlace = Math.max(0, Math.min(place, groups.length - 1));
  showToken(null);
  setOptions("colour", [...new Set(["log-prob", ...responses.flatMap((x) => Object.keys(x.values)), "nothing"])]);
  const [group, colour] = [groups[groupPlace], colourScale(responses)];
  byId("curves").replaceChildren(...[...curves].map(drawCurve));
  byId("notes").replaceChildren(element("p", {}, [count, ...(isTraining ? step.notes : []), ...run.notes].join(" ")));
  byId("groups").replaceChildren(...groups.map(drawButton));
  byId("group").replaceChildren();
  if (!group) return;
  byId("group").append(
    element("pre", { className: "context", tabIndex: 0 }, group.prompt),
    element("p", {}, element("b", {}, "Reference: "), group.answer ?? "none recorded"),
    element("div", { className: "responses" }, ...group.responses.map((response) => drawResponse(response, colour))),
  );
}

function moveStep(by) {
  byId("step").value = steps[byId("step").selectedIndex + by] ?? chosenStep();
  show();
}

const KEYS = {
  "[": () => moveStep(-1),
  "]": () => moveStep(1),
  k: () => pickGroup(groupPlace - 1),
  j: () => pickGroup(groupPlace + 1),
  "/": () => byId("search").focus(),
};
document.onkeydown = (event) => {
  if (event.key === "Escape") byId("search").blur();
  if (event.target === byId("search") || event.metaKey || (event.ctrlKey && !event.altKey) || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
};
for (const id of ["step", "source", "filter", "search"]) byId(id).oninput = () => show();
for (const id of ["colour", "change"]) byId(id).oninput = () => show(groupPlace);
byId("metric").oninput = () => {
  if (byId("metric").value) curves.add(byId("metric").value);
  show(groupPlace);
};

document.title = byId("name").textContent = printable(run.name);
setOptions("metric", ["", ...Object.keys(run.curves).sort()]);
setOptions("filter", Object.keys(FILTERS));
setOptions("step", steps, (step) => (run.steps[step].has_rollouts ? `${step} (rollouts)` : step));
byId("step").value = steps.findLast((step) => run.steps[step].groups.length) ?? steps.at(-1);
show();

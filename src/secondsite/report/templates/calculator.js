"use strict";
// The arithmetic follows learners/equations/equation.py. No text is ever run, or read as HTML.
const byId = (id) => document.getElementById(id);
const model = JSON.parse(byId("model").textContent);
const Z = 1.959963984540054, LEAST_RISK = 1e-15, MOST_LOG_HAZARD = 30;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (a, b) => sum(a.map((value, at) => value * b[at]));
const clip = (x, low, high) => Math.min(Math.max(x, low), high);
const expit = (x) => 1 / (1 + Math.exp(-x));
const cube = (x) => Math.max(x, 0) ** 3;
const comparison = (holds) => (a, b) =>
  Number.isNaN(a) || Number.isNaN(b) ? NaN : Number(holds(Math.fround(a), Math.fround(b)));

const OPERATIONS = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
  "^": Math.pow,
  "==": comparison((a, b) => a === b),
  "!=": comparison((a, b) => a !== b),
  "<": comparison((a, b) => a < b),
  "<=": comparison((a, b) => a <= b),
  ">": comparison((a, b) => a > b),
  ">=": comparison((a, b) => a >= b),
  negative: (a) => -a,
  and: (a, b) => a * b,
  or: (a, b) => a + b - a * b,
  not: (a) => 1 - a,
  log: Math.log,
  log2: Math.log2,
  log10: Math.log10,
  exp: Math.exp,
  sqrt: Math.sqrt,
  abs: Math.abs,
  min: Math.min,
  max: Math.max,
  clip,
  spline: (x, t, a, b, c) =>
    (cube(x - t) - (cube(x - b) * (c - t)) / (c - b) + (cube(x - c) * (b - t)) / (c - b)) /
    (c - a) ** 2,
};

// A tree is a number, or a list of an operation and its arguments.
function computed(tree, values, row) {
  if (typeof tree === "number") return tree;
  const [operation, ...args] = tree;
  if (operation === "name") return values[args[0]];
  if (operation === "missing") return Number(Number.isNaN(row[args[0]]));
  const each = args.map((one) => computed(one, values, row));
  // A value that is imputed between two codes counts as a share of each.
  const name = args.some((one) => typeof one === "number") && args.find((one) => one[0] === "name");
  if (["==", "!="].includes(operation) && name && Number.isNaN(row[name[1]])) {
    const share = Math.max(1 - Math.abs(each[0] - each[1]), 0);
    return operation === "==" ? share : 1 - share;
  }
  return OPERATIONS[operation](...each);
}

// Solves a positive definite system, whose rows each end with their right-hand side.
function solved(rows) {
  rows.forEach((pivot, at) => {
    for (const row of rows.filter((other) => other !== pivot)) {
      const factor = row[at] / pivot[at];
      for (let k = at; k < row.length; k++) row[k] -= factor * pivot[k];
    }
  });
  return rows.map((row, at) => row[rows.length] / row[at]);
}

// Replaces each NaN by its conditional mean, or else by its stand-in.
function filled(row) {
  const values = [...row];
  if (model.imputer) {
    const { places, means, spreads, lows, highs, precision } = model.imputer;
    const z = places.map((at, i) => (clip(row[at], lows[i], highs[i]) - means[i]) / spreads[i]);
    const lacking = [...z.keys()].filter((i) => Number.isNaN(z[i]));
    const known = z.map((value) => value || 0);
    const found = solved(
      lacking.map((i) => [...lacking.map((j) => precision[i][j]), -dot(known, precision[i])]),
    );
    lacking.forEach((i, k) => {
      values[places[i]] = clip(means[i] + spreads[i] * found[k], lows[i], highs[i]);
    });
  }
  return values.map((value, at) => (Number.isNaN(value) ? (model.standIns[at] ?? NaN) : value));
}

// Each answer is a number, the place of a category's level, or NaN if it is not known.
function patientOf(answers) {
  const row = model.fields.flatMap(({ levels }, at) => {
    const answer = answers[at];
    if (!levels) return [Math.fround(answer)];
    return levels.map((_, level) => (Number.isNaN(answer) ? NaN : Number(level === answer)));
  });
  const values = filled(row);
  return { values, columns: [1, ...model.terms.map(({ tree }) => computed(tree, values, row))] };
}

// Returns the logit of the uncalibrated risk or, with follow-up, its complementary log-log.
function linear(columns, parameters) {
  if (!model.exposures) return dot(columns, parameters);
  const size = columns.length + model.exposures.length - 1;
  const causes = parameters.length > size ? [parameters, parameters.slice(size)] : [parameters];
  const [event, competing] = causes.map((own) => {
    let log = dot(columns, own);
    return model.exposures.map((exposure, period) => {
      if (period) log += own[columns.length + period - 1];
      return exposure * Math.exp(Math.min(log, MOST_LOG_HAZARD));
    });
  });
  if (!competing) return Math.log(sum(event));
  let risk = 0, free = 1;
  event.forEach((hazard, period) => {
    const either = hazard + competing[period];
    risk += (free * -Math.expm1(-either) * hazard) / Math.max(either, 1e-300);
    free *= Math.exp(-either);
  });
  return Math.log(-Math.log1p(-clip(risk, LEAST_RISK, 1 - LEAST_RISK)));
}

function riskAt(value) {
  if (model.followUp) {
    const risk = clip(-Math.expm1(-Math.exp(value)), LEAST_RISK, 1 - LEAST_RISK);
    value = Math.log(risk / (1 - risk));
  }
  return expit(model.calibration.intercept + model.calibration.slope * value);
}

// The delta method. Each derivative is a central difference of 1/10,000 of a standard error.
function standardError(columns) {
  const gradient = model.covariance.map((row, at) => {
    const step = 1e-4 * Math.sqrt(row[at]);
    const moved = (by) => linear(columns, model.parameters.map((x, k) => (k === at ? x + by : x)));
    return step && (moved(step) - moved(-step)) / (2 * step);
  });
  const parts = model.covariance.map(
    (row, at) => gradient[at] * (2 * dot(row, gradient) - row[at] * gradient[at]),
  );
  return Math.sqrt(sum(parts));
}

function isInside({ range }, answer) {
  const [low, high] = (range ?? [-Infinity, Infinity]).map(Math.fround);
  return low <= Math.fround(answer) && Math.fround(answer) <= high;
}

// Returns a field's answer, or what is wrong with it, or neither if it is still empty.
function read(field, at) {
  const input = byId(`value-${at}`), text = input.value.trim().replace("−", "-");
  input.disabled = Boolean(byId(`unknown-${at}`)?.checked);
  if (input.disabled || (field.choices && text === "unknown")) return { answer: NaN };
  if (!text) return {};
  if (field.choices) return { answer: field.choices[Number(text)][1] };
  if (/^[-+]?[1-9]\d{0,2},\d{3}$/.test(text)) {
    return { fault: `Write ${text.replace(",", "")} or ${text.replace(",", ".")}.` };
  }
  const isNumber = /^[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?$/i.test(text);
  const answer = Number(text.replace(",", "."));
  if (!isNumber) return { fault: "Enter a number, without its unit." };
  if (!Number.isFinite(Math.fround(answer))) return { fault: "This number is too large." };
  if (isInside(field, answer)) return { answer };
  return { fault: `Enter a number from ${field.range.join(" to ")}.` };
}

function percent(risk) {
  if (risk < 0.001) return "under 0.1%";
  return risk > 0.999 ? "over 99.9%" : `${(100 * risk).toFixed(1)}%`;
}

function add(parent, tag, text = "", className = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(element);
}

function showCautions(answers, values) {
  const say = (text) => add(byId("cautions"), "li", text);
  model.fields.forEach(({ label, levels, choices, first }, at) => {
    const { places = [], lows = [], highs = [] } = model.imputer ?? {};
    const range = [lows, highs].map((ends) => ends[places.indexOf(first)]);
    if (Number.isNaN(answers[at])) {
      const shares = levels?.map((level, k) => `${Math.round(100 * values[first + k])}% ${level}`);
      const taken = shares?.join(", ") ?? Number(values[first].toPrecision(3));
      if (!Number.isNaN(values[first])) say(`${label} is not known, and counts as ${taken}.`);
    } else if (!choices && places.includes(first) && !isInside({ range }, answers[at])) {
      say(`Few of the model's patients, if any, had ${label} outside ${range.join(" to ")}.`);
    }
  });
  byId("cautioned").hidden = !byId("cautions").children.length;
}

// Returns how the risk differs from that with one answer changed to a reference: the nearest that
// makes a difference. A number with no reference is compared with one less, or else one more.
function moveOf(field, at, answers, risk) {
  const own = answers[at], nearby = [own - 1, own + 1].filter((x) => x >= 0 || own < 0);
  const named = (answer) => field.choices?.find((choice) => choice[1] === answer)[0] ?? answer;
  const found = (field.references.length ? field.references : nearby)
    .map((other) => (field.choices ? other : Number(other.toPrecision(12))))
    .filter((other) => other !== own && isInside(field, other))
    .sort((a, b) => Math.abs(a - own) - Math.abs(b - own) || a - b)
    .flatMap((other) => {
      const { columns } = patientOf(answers.map((answer, k) => (k === at ? other : answer)));
      const change = 100 * (risk - riskAt(linear(columns, model.parameters)));
      const text = `${field.label}: ${named(own)}, against ${named(other)}`;
      return columns.every(Number.isFinite) ? [{ text, change }] : [];
    });
  return found.find(({ change }) => change) ?? found[0];
}

function showMoves(answers, risk) {
  const moves = model.fields
    .map((field, at) => !Number.isNaN(answers[at]) && moveOf(field, at, answers, risk))
    .filter(Boolean);
  moves.sort((a, b) => Math.abs(b.change) - Math.abs(a.change));
  for (const { text, change } of moves) {
    const item = add(byId("moves"), "li"), size = Math.abs(change).toFixed(1);
    add(item, "bdi", text);
    add(item, "b", Number(size) ? ` ${change < 0 ? "−" : "+"}${size}` : " 0.0");
    const bar = add(item, "span", "", change < 0 ? "bar down" : "bar up");
    bar.style.width = `${(50 * Math.abs(change)) / Math.max(Math.abs(moves[0].change), 1)}%`;
  }
  byId("moved").hidden = !moves.length;
}

function update() {
  // Everything is cleared first, so that no fault can leave an earlier patient's risk standing.
  const result = byId("result"), say = (text) => (byId("remark").textContent = text);
  for (const key of ["risk", "lower", "upper"]) delete result.dataset[key];
  for (const id of ["risk", "remark", "moves", "cautions"]) byId(id).replaceChildren();
  byId("moved").hidden = byId("cautioned").hidden = true;

  const entries = model.fields.map(read), answers = entries.map(({ answer }) => answer);
  const patient = answers.includes(undefined) ? null : patientOf(answers);
  model.terms.forEach(({ text, fields }, term) => {
    if (!patient || Number.isFinite(patient.columns[term + 1])) return;
    for (const at of fields) entries[at].fault = `With this, the term ${text} has no value.`;
  });
  entries.forEach(({ fault }, at) => {
    byId(`fault-${at}`).textContent = fault ?? "";
    byId(`value-${at}`).setAttribute("aria-invalid", Boolean(fault));
  });
  const wrong = entries.findIndex(({ fault }) => fault);
  if (wrong >= 0) return say(`To see the risk, correct ${model.fields[wrong].label}.`);
  if (!patient) {
    const [next, ...more] = model.fields.filter((_, at) => answers[at] === undefined);
    const others = more.length ? ` and ${more.length} more` : "";
    return say(`To see the risk, fill in ${next.label}${others}.`);
  }
  const value = linear(patient.columns, model.parameters), risk = riskAt(value);
  if (!patient.columns.every(Number.isFinite) || Number.isNaN(risk)) {
    return say("The risk cannot be calculated for these values.");
  }
  result.dataset.risk = risk;
  byId("risk").textContent = percent(risk);
  const error = model.covariance.length ? standardError(patient.columns) : NaN;
  if (Number.isFinite(error)) {
    const [lower, upper] = [riskAt(value - Z * error), riskAt(value + Z * error)];
    Object.assign(result.dataset, { lower, upper });
    say(`95% confidence interval: ${percent(lower)} to ${percent(upper)}`);
  } else {
    say("This risk has no confidence interval.");
  }
  showCautions(answers, patient.values);
  showMoves(answers, risk);
}

const form = byId("patient");
for (const event of ["input", "change"]) form.addEventListener(event, update);
form.addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => {
  form.reset();
  update();
});
addEventListener("pageshow", update); // a browser may restore the fields, and tell no listener
update();

import { api, byId, element, figure, showMessage } from "./common.js";

const [kind, step, slider, follow, outcome, groups] = ["kind", "step", "step-slider", "follow", "outcome", "groups"].map(byId);
let run = null;
let shown = null; // the API path of the groups on display

// Shows the replies of the chosen step, given the run's summary.
export function showRollouts(summary) {
  if (summary.id !== run?.id) follow.checked = true;
  if (summary.rewrites !== run?.rewrites) shown = null; // a resumed run may have other replies at the same step
  run = summary;
  update();
}

function update() {
  const isHeldOut = kind.value === "eval";
  const [first, last] = isHeldOut ? [0, run.evaluated_steps.at(-1) ?? -1] : [1, run.step];
  let wanted = follow.checked ? last : Math.min(Math.max(Math.round(step.valueAsNumber) || 0, first), last);
  if (isHeldOut) wanted = run.evaluated_steps.findLast((each) => each <= wanted) ?? last;
  Object.assign(slider, { min: first, max: Math.max(first, last), value: wanted });
  if (document.activeElement !== step) step.value = last < first ? "" : wanted;
  const path = last < first ? "" : `runs/${run.id}/rollouts?step=${wanted}&kind=${kind.value}&outcome=${outcome.value}`;
  if (path === shown) return;
  shown = path;
  if (path) load(path, 0);
  else showNone("None yet.");
}

async function load(path, offset) {
  const page = await api(`${path}&offset=${offset}`).catch((error) => ({ error }));
  if (path !== shown) return;
  if (page.error) {
    shown = null;
    return showNone(page.error.message);
  }
  showGrading(page);
  const next = offset + page.data.length;
  const more = element("button", {}, `Show more of ${page.total}`);
  more.onclick = () => {
    more.remove();
    load(path, next);
  };
  if (!offset) groups.replaceChildren(page.total ? "" : note("No group of this step has that outcome."));
  groups.append(...page.data.map((each) => group(each, page)), next < page.total ? more : "");
}

const note = (text) => element("p", { className: "dim" }, text);

function showNone(reason) {
  showMessage(byId("grading"), null);
  groups.replaceChildren(note(reason));
}

function showGrading({ main_reward: name, is_pass_or_fail: isPassOrFail }) {
  const meaning = isPassOrFail ? "Green replies pass it, and red ones do not." : "It is graded, so no reply is right or wrong.";
  showMessage(byId("grading"), `Main reward: ${name}. ${meaning}`);
  for (const option of outcome.options) option.disabled = !isPassOrFail && ["right", "wrong"].includes(option.value);
}

function group({ prompt, answer, replies, passed }, page) {
  const withoutVerdict = (row) => (page.is_pass_or_fail || row.error ? "unscored" : "neutral");
  const tones = replies.map((row, index) => (passed[index] == null ? withoutVerdict(row) : passed[index] ? "right" : "wrong"));
  const turns = typeof prompt === "string" ? [{ content: prompt }] : prompt;
  const marks = replies.map((each, index) => element("i", { className: tones[index], title: `reward ${figure(each.reward)}` }));
  const summary = element(
    "summary",
    {},
    element("span", { className: "question" }, turns.at(-1).content),
    answer != null && element("span", { className: "dim gold" }, `answer ${answer}`),
    element("span", { className: "marks" }, ...marks),
  );
  const details = element("details", { className: "group" }, summary);
  summary.onclick = () => {
    follow.checked = false; // or the next step would replace the group while it is being read
    if (details.children.length > 1) return;
    const text = turns.map((turn) => (turn.role ? `${turn.role}: ${turn.content}` : turn.content)).join("\n\n");
    const cards = replies.map((row, index) => reply(row, tones[index]));
    details.append(element("pre", { className: "prompt" }, text), element("div", { className: "replies" }, ...cards));
  };
  return details;
}

function reply(row, tone) {
  const advantage = row.advantage == null ? "" : ` · advantage ${row.advantage > 0 ? "+" : ""}${row.advantage.toFixed(2)}`;
  const parts = Object.entries(row.rewards).map(([name, score]) => `${name} ${figure(score)}`);
  const facts = [
    "extracted" in row && (row.extracted == null ? "no answer" : `extracted ${row.extracted}`),
    parts.length > 1 && parts.join(", "),
    `${row.tokens} tokens${row.truncated ? ", cut off" : ""}`,
    ["row", "outage"].includes(row.error_cause) && "advantage" in row && "left out of training",
  ];
  return element(
    "article",
    { className: `reply ${tone}` },
    element("p", {}, element("b", {}, `reward ${figure(row.reward)}`), element("span", {}, advantage)),
    element("p", { className: "dim", title: row.reason ?? "" }, facts.filter(Boolean).join(" · ")),
    row.error && element("p", { className: "wrong" }, row.error),
    element("pre", {}, row.completion),
  );
}

slider.oninput = step.oninput = (event) => {
  follow.checked = false;
  if (event.target === slider) step.value = slider.value;
  update();
};
kind.onchange = outcome.onchange = follow.onchange = update;

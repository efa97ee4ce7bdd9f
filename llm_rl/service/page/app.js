import { charts } from "./charts.js";
import { api, byId, drawIfChanged, element, showMessage } from "./common.js";
import { askForJob } from "./new-job.js";
import { showRollouts } from "./rollouts.js";

const POLL_MILLISECONDS = 1500;
const COLOURS = ["#3b6fe8", "#e07b1a", "#1d9e6b", "#c94a9c", "#8a63d9", "#16a0b5", "#b39a14", "#d9503f"];
const ACTIONS = {
  queued: ["pause", "cancel"],
  running: ["pause", "cancel"],
  paused: ["resume", "cancel"],
  failed: ["resume", "delete"],
  cancelled: ["delete"],
  succeeded: ["delete"],
};
const CONFIRMATIONS = {
  cancel: (name) => `Cancel ${name}? It cannot be resumed.`,
  delete: (name) => `Delete ${name}, with its model, checkpoints and logs? This cannot be undone.`,
};

let latestRefresh = 0; // a slow refresh must not draw over a later one
let runs = [];

// Returns the ids of the open run and then the overlaid ones. They are kept in the URL, so that a view can be shared.
const chosen = () => location.hash.slice(1).split(",").filter((id) => runs.some((run) => run.id === id));
const showError = (error) => showMessage(byId("trouble"), error.message);

async function refresh() {
  const thisRefresh = ++latestRefresh;
  const listed = await api("runs");
  if (thisRefresh !== latestRefresh) return;
  runs = listed.data;
  drawIfChanged(byId("evaluations"), listed.evaluations, () => listed.evaluations.map(evaluationEntry));
  if (!chosen().length && runs.length) history.replaceState(null, "", `#${runs[0].id}`);
  showList();
  const shown = await Promise.all(
    chosen().map(async (id, number) => ({
      ...runs.find((run) => run.id === id),
      ...(await api(`runs/${id}`)),
      colour: COLOURS[number % COLOURS.length],
    })),
  );
  if (thisRefresh !== latestRefresh) return;
  showMessage(byId("trouble"), null);
  byId("welcome").hidden = runs.length > 0;
  byId("run").hidden = !shown.length;
  if (shown.length) showRuns(shown);
}

// Returns the list entry of an unfinished evaluation. It is listed because it uses devices that a job may wait for.
function evaluationEntry(id) {
  const onclick = () => api(`evaluations/${id}/cancel`, { method: "POST" }).then(refresh).catch(showError);
  const name = element("a", {}, `evaluation ${id.slice(8, 14)}`);
  return element("div", { className: "entry" }, name, element("button", { onclick }, "Cancel"));
}

function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const unit = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= length);
  return unit ? `${Math.floor(seconds / unit[0])} ${unit[1]} ago` : "just now";
}

function showList() {
  const ids = chosen();
  const wanted = byId("search").value.toLowerCase();
  const entries = runs
    .filter((run) => `${run.name} ${run.status ?? ""} ${run.id}`.toLowerCase().includes(wanted))
    .map((run) => [run.id, run.name, run.status, ago(run.time)]);
  drawIfChanged(byId("runs"), [entries, ids], () =>
    entries.map(([id, name, status, age]) => {
      const tick = element("input", { type: "checkbox", checked: ids.includes(id), ariaLabel: `Overlay ${name}` });
      tick.style.accentColor = COLOURS[ids.indexOf(id) % COLOURS.length];
      tick.onchange = () => (location.hash = (tick.checked ? [...ids, id] : ids.filter((each) => each !== id)).join(","));
      const state = status && element("span", { className: status }, `${status} · `);
      const link = element("a", { href: `#${id}` }, name, element("small", { className: "dim" }, state, age));
      return element("div", { className: id === ids[0] ? "entry current" : "entry" }, tick, link);
    }),
  );
}

function showRuns(shown) {
  const [run] = shown;
  document.title = `${run.name} · llm-rl`;
  const steps = run.last_step ? `step ${run.step} of ${run.last_step}` : run.status === "running" && "loading the model";
  const smoothing = run.steps_a_point > 1 && `each point is the mean of ${run.steps_a_point} steps`;
  const facts = [run.status, steps, run.model, run.status && run.id, smoothing].filter(Boolean).join(" · ");
  drawIfChanged(byId("name"), run.name, () => [run.name]);
  drawIfChanged(byId("facts"), facts, () => [facts]);
  Object.assign(byId("progress"), { max: run.last_step || 1, value: run.step });
  drawIfChanged(byId("actions"), [run.id, run.status], () => actions(run));
  drawIfChanged(byId("findings"), [run.error, run.findings], () => [
    run.error ? notice("The job failed.", run.error.message, "bad") : "",
    ...run.findings.map((finding) => notice(finding.problem, finding.advice)),
  ]);
  showScores(run);
  const legend = shown.length > 1 ? shown.map((each) => [each.name, each.colour]) : [];
  drawIfChanged(byId("legend"), legend, () =>
    legend.map(([name, colour]) => element("span", {}, element("span", { style: `color: ${colour}` }, "● "), name)),
  );
  drawIfChanged(byId("charts"), shown.map((each) => [each.id, each.curves, each.evaluations]), () => charts(shown));
  showRollouts(run);
}

function showScores({ scores, changes }) {
  byId("scores").hidden = !scores && !changes.length;
  drawIfChanged(byId("scores"), [scores, changes], () => [
    ...(scores?.lines ?? []).map((line) => element("p", {}, line)),
    scores?.verdict ? element("p", {}, element("b", {}, scores.verdict)) : "",
    ...changes.map((change) => element("p", { className: "dim" }, change)),
  ]);
}

function notice(problem, advice, tone = "") {
  return element("p", { className: `notice ${tone}` }, element("b", {}, problem), ` ${advice}`);
}

// Returns the buttons that the run's status allows.
function actions(run) {
  const job = `fine_tuning/jobs/${run.id}`;
  const refusal = element("p", { className: "notice bad", role: "alert", hidden: true }); // the next poll would clear the page's own notice
  const buttons = (ACTIONS[run.status] ?? []).map((action) => {
    const onclick = () => {
      if (action in CONFIRMATIONS && !confirm(CONFIRMATIONS[action](run.name))) return;
      const request = action === "delete" ? api(job, { method: "DELETE" }) : api(`${job}/${action}`, { method: "POST" });
      request.then(refresh).catch((error) => showMessage(refusal, error.message));
    };
    return element("button", { onclick }, action[0].toUpperCase() + action.slice(1));
  });
  const download = element("a", { className: "button", href: `v1/${job}/model` }, "Download model");
  return [run.status === "succeeded" ? download : "", ...buttons, refusal];
}

async function showRecipe() {
  if (!byId("recipe").open) return;
  const text = await api(`runs/${chosen()[0]}/recipe`).catch((error) => error.message);
  byId("recipe").querySelector("pre").textContent = text;
}

async function poll() {
  if (!document.hidden || !latestRefresh) await refresh().catch(showError);
  setTimeout(poll, POLL_MILLISECONDS);
}

window.onhashchange = () => refresh().then(showRecipe).catch(showError);
byId("search").oninput = showList;
byId("recipe").ontoggle = showRecipe;
byId("new-job").onclick = () => askForJob((job) => (location.hash = job.id)).catch(showError);
poll();

export const byId = (id) => document.getElementById(id);

// Returns a new element. Children are nodes or text, never markup, so HTML in a reply is shown as written.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

// Calls /v1/PATH and returns its JSON or text. On failure, it throws an Error with the service's message.
export async function api(path, { method = "GET", body } = {}) {
  const headers = { "x-llm-rl-page": "1" };
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, { method, headers, body }).catch(() => {
    throw new Error("The service does not answer. Is it still running?");
  });
  if (response.status === 401) location.reload();
  const isJson = response.headers.get("content-type")?.includes("json");
  const content = await (isJson ? response.json() : response.text());
  if (!response.ok) throw new Error(content.error?.message ?? `The service answered ${response.status}.`);
  return content;
}

// Puts the message in the node, or hides the node if there is none.
export function showMessage(node, message) {
  node.textContent = message ?? "";
  node.hidden = !message;
}

// Redraws a node only when its inputs change, because a redraw loses the reader's selection, focus and clicks.
const drawn = new WeakMap();
export function drawIfChanged(node, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (drawn.get(node) !== key) node.replaceChildren(...draw());
  drawn.set(node, key);
}

export const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 6))));
export const percent = (value) => (value == null ? "–" : `${Number((100 * value).toFixed(1))}%`);

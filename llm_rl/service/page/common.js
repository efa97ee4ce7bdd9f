export const byId = (id) => document.getElementById(id);

// Children are nodes or text, never markup, so a reply that contains HTML is shown as it was written.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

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

export function say(node, message) {
  node.textContent = message ?? "";
  node.hidden = !message;
}

// Drawing the same thing again would lose the reader's selection, focus and clicks.
const drawn = new WeakMap();
export function drawIfChanged(node, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (drawn.get(node) !== key) node.replaceChildren(...draw());
  drawn.set(node, key);
}

export const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 6))));
export const percent = (value) => (value == null ? "–" : `${Number((100 * value).toFixed(1))}%`);

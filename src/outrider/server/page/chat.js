// The conversation. It uses only the API that any client has.

import { element, render } from "./markdown.js";
import { watchStages } from "./stages.js";

const $ = (id) => document.getElementById(id);
const turns = []; // each message, with the element that shows it
let running; // stops the reply in progress

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(key ? "That API key is wrong." : "This server needs an API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function notify(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

function showButtons() {
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("retry").hidden = Boolean(running) || !turns.length;
}

function addTurn(role, content) {
  const view = Object.assign(element("div", content), { className: role });
  $("turns").append(view);
  $("turns").scrollTop = $("turns").scrollHeight;
  turns.push({ message: { role, content }, view });
  return turns.at(-1);
}

function requestBody() {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const sampling = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  return JSON.stringify({
    messages: [...system, ...turns.map((turn) => turn.message)],
    ...Object.fromEntries(sampling.map(([name, value]) => [name, Number(value)])),
    stream: true,
    return_drafted: true,
  });
}

// Draws at most once a frame, and follows the text only if the reader is at its end.
function painter({ message, view }) {
  const thought = element("div");
  const fold = Object.assign(element("details", element("summary", "Thought"), thought), { className: "thought", hidden: true });
  const answer = element("div");
  view.append(fold, answer);
  let isDue = false;
  const paint = () => {
    const list = $("turns");
    const follows = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
    fold.hidden = !message.reasoning;
    thought.textContent = message.reasoning ?? "";
    answer.replaceChildren(...render(message.content));
    if (follows) list.scrollTop = list.scrollHeight;
    isDue = false;
  };
  return () => (isDue ||= requestAnimationFrame(paint));
}

function draftMarker() {
  const decoder = new TextDecoder();
  let count = 0, accepted = 0, first;
  $("tokens").replaceChildren();
  return (tokens) => {
    for (const token of tokens) {
      const text = decoder.decode(Uint8Array.from(token.bytes), { stream: true });
      $("tokens").append(token.accepted ? element("mark", text) : text);
      count++;
      accepted += token.accepted;
    }
    first ??= { at: performance.now(), count };
    const seconds = (performance.now() - first.at) / 1000;
    const rate = seconds > 0.2 ? `, ${((count - first.count) / seconds).toFixed(1)} a second` : "";
    $("figures").textContent = `${accepted} of ${count} tokens${rate}`;
  };
}

async function reply() {
  const body = requestBody();
  const turn = addTurn("assistant", "");
  const paint = painter(turn);
  const mark = draftMarker();
  running = new AbortController();
  notify("");
  showButtons();
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const [{ delta, drafted, finish_reason }] = event.choices;
      turn.message.content += delta.content ?? "";
      if (delta.reasoning) turn.message.reasoning = (turn.message.reasoning ?? "") + delta.reasoning;
      if (drafted) mark(drafted);
      if (finish_reason === "length") notify("The reply has reached its token limit.");
      paint();
    }
  } catch (error) {
    if (error.name !== "AbortError") notify(error.message);
  }
  if (!turn.message.content && !turn.message.reasoning && turns.at(-1) === turn) turns.pop().view.remove();
  running = undefined;
  showButtons();
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    notify("");
  } catch (error) {
    notify(error.message);
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("text").value.trim()) return;
  addTurn("user", $("text").value);
  $("text").value = "";
  reply();
};
$("text").onkeydown = (event) => {
  // A phone has no Shift-Enter, so there Enter makes a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("retry").onclick = () => {
  if (turns.at(-1).message.role === "assistant") turns.pop().view.remove();
  reply();
};
$("clear").onclick = () => {
  running?.abort();
  for (const turn of turns.splice(0)) turn.view.remove();
  notify("");
  showButtons();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  showModel();
};
showModel();
watchStages($("stages"));

"""The page on which a person drops images, and reads the model's answers."""

from fedcausal_app.inference.serving.guard import MOST_BYTES
from fedcausal_app.inference.serving.pages import WebPage

_BODY = """<div id="about"></div>
<label id="drop">Drop images or DICOM files here, or <input id="file" type="file" multiple></label>
<p class="soft">Each is shown as the model reads it. The server stores no image.</p>
<div id="answer" aria-live="polite"></div>
"""
_STYLE = """
#drop { display: block; margin-top: 1rem; padding: 2rem 1rem; border: 2px dashed #888;
  text-align: center; }
article { display: flow-root; border-top: 1px solid #d5dae1; padding: .6rem 0; }
article img { float: right; width: min(40%, 12rem); margin: 0 0 .5rem .8rem;
  border: 1px solid #d5dae1; }
article .warning { display: flow-root; }
h2 { margin: 0; font-size: 1.3rem; }
td + td { padding-left: 1.5rem; text-align: right; white-space: nowrap; }
"""
_SCRIPT = """
const percent = share => (100 * share).toFixed(1) + "%";
const failed = new Map();  // each card that has no answer, with its file
let queue = Promise.resolve(), hasCases = false;

async function refresh() {
  const about = element("about");
  try {
    const {task, sentences, cautions} = await call("about");
    hasCases = task.endsWith("cases");
    about.replaceChildren();
    add(about, "p", sentences.join(" "));
    for (const text of cautions) add(about, "p", text, "warning");
    for (const [card, file] of [...failed]) ask(card, file);
  } catch (error) {
    about.replaceChildren();
    add(about, "p", error.message, "warning");
  }
}

function show(card, reply) {
  Object.assign(add(card, "img"), {src: reply.picture, alt: "The image, as the model reads it"});
  const ranked = Object.entries(reply.probabilities).sort((a, b) => b[1] - a[1]);
  let scores = card;
  if (reply.doubt) {
    add(card, "p", "No answer. " + reply.doubt, "warning");
    scores = add(card, "details", "", "soft");
    add(scores, "summary", "Its scores, which cannot be trusted");
  } else if (reply.findings) {
    add(card, "h2", reply.findings.join(", ") || "No finding");
  } else {
    add(card, "h2", reply.reason ? reply.label : `${reply.label}, ${percent(reply.confidence)}`);
    if (reply.reason) add(card, "p", reply.reason);
    if (reply.set) add(card, "p", "Plausible: " + reply.set.join(" or "));
  }
  if (reply.decisive) {
    const weights = reply.decisive.map(([name, weight]) => `${name} (${percent(weight)})`);
    add(scores, "p", `Of its ${reply.images} images, these count most: ${weights.join(", ")}`);
  }
  const table = add(scores, "table");
  for (const [label, share] of reply.findings ? ranked : ranked.slice(0, 10)) {
    const row = add(table, "tr");
    add(row, "td", label);
    add(row, "td", percent(share));
    if (reply.findings) add(row, "td", "from " + percent(reply.thresholds[label]), "soft");
  }
  for (const text of reply.warnings) add(card, "p", text, "warning");
}

function clear(card, file) {
  card.replaceChildren();
  add(card, "p", file.name, "soft");
}

async function send(file) {
  if (file.size > MOST_BYTES) throw new Error(`The file is over ${MOST_BYTES / 2 ** 20} MB.`);
  const headers = /\\.dcm$/i.test(file.name) ? {"Content-Type": "application/dicom"} : {};
  const seconds = (file.form ? 300 : 20) + Math.floor(file.size / 2 ** 18);
  return call("predict?picture=true", {method: "POST", body: file.form || file, headers, seconds});
}

// One at a time, so that no file's time runs out while it waits for the others.
function ask(card, file) {
  failed.delete(card);
  clear(card, file);
  add(card, "p", "Working…");
  queue = queue.then(() => send(file)).then(reply => {
    clear(card, file);
    show(card, reply);
  }).catch(error => {
    clear(card, file);
    failed.set(card, file);
    add(card, "p", error.message, "warning");
    add(card, "button", "Try again").onclick = () => ask(card, file);
  });
}

function asCase(files) {
  const form = new FormData(), size = files.reduce((sum, file) => sum + file.size, 0);
  for (const file of files) form.append("files", file);
  return {name: `A case of ${files.length === 1 ? "1 file" : files.length + " files"}`, size, form};
}

function take(given) {
  const files = hasCases && given.length ? [asCase([...given])] : [...given];
  const cards = files.map(file => {
    const card = document.createElement("article");
    ask(card, file);
    return card;
  });
  element("answer").prepend(...cards);
}

element("file").onchange = event => { take(event.target.files); event.target.value = ""; };
document.ondragover = event => event.preventDefault();
document.ondrop = event => { event.preventDefault(); take(event.dataTransfer.files); };
"""
PAGE = WebPage("Classify images", _BODY, _STYLE, f"const MOST_BYTES = {MOST_BYTES};{_SCRIPT}")

"""The page on which a person drops an image. It loads nothing from anywhere else."""

import base64
import hashlib

_SCRIPT = """
const element = id => document.getElementById(id);
let latest;

function add(parent, tag, text) {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function show(name, reply) {
  const answer = element("answer");
  answer.replaceChildren();
  add(answer, "p", name);
  if (reply.error) return add(answer, "p", reply.error).className = "warning";
  const percent = share => (100 * share).toFixed(1) + "%";
  add(answer, "h2", `${reply.label}, ${percent(reply.confidence)}`);
  if (reply.set) add(answer, "p", "Plausible: " + reply.set.join(" or "));
  if (reply.unfamiliar) reply.warnings.unshift("This image is unlike those that the model knows.");
  for (const text of reply.warnings) add(answer, "p", text).className = "warning";
  const table = add(answer, "table", "");
  const ranked = Object.entries(reply.probabilities).sort((a, b) => b[1] - a[1]);
  for (const [label, share] of ranked.slice(0, 10)) {
    const row = add(table, "tr", "");
    add(row, "td", label);
    add(row, "td", percent(share));
  }
}

async function send(file) {
  if (!file) return;
  latest = file;
  element("answer").textContent = "Working…";
  const picture = element("picture");
  URL.revokeObjectURL(picture.src);
  picture.hidden = true;
  picture.onload = () => picture.hidden = false;
  picture.src = URL.createObjectURL(file);
  const headers = {Authorization: "Bearer " + element("token").value.trim()};
  if (/\\.dcm$/i.test(file.name)) headers["Content-Type"] = "application/dicom";
  const reply = await fetch("predict", {method: "POST", body: file, headers})
    .then(response => response.json())
    .catch(() => ({error: "The server did not answer. The file may be too large."}));
  if (file === latest) show(file.name, reply);
}

element("file").onchange = event => { send(event.target.files[0]); event.target.value = ""; };
document.ondragover = event => event.preventDefault();
document.ondrop = event => { event.preventDefault(); send(event.dataTransfer.files[0]); };
"""
_STYLE = """
body { font: 1rem/1.5 system-ui, sans-serif; max-width: 36rem; margin: 2rem auto; padding: 0 1rem; }
#drop { display: block; padding: 2.5rem 1rem; border: 2px dashed #888; text-align: center; }
img { max-width: 100%; max-height: 16rem; margin-top: 1rem; }
td + td { padding-left: 2rem; text-align: right; }
.warning { color: #a33; }
#answer { overflow-wrap: anywhere; }
"""
_DIGEST = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; script-src 'sha256-{_DIGEST}'; "
    "style-src 'unsafe-inline'; img-src blob: data:; connect-src 'self'; frame-ancestors 'none'"
}


def html(needs_token: bool) -> str:
    """The page, with a field for the token if the server has one."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>fedcausal</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<h1>Classify an image</h1>
<p {"" if needs_token else "hidden"}><label>Token <input id="token" type="password"></label></p>
<label id="drop">Drop an image or a DICOM file here, or <input id="file" type="file"></label>
<p>The server stores no image.</p>
<img id="picture" alt="The image" hidden>
<div id="answer" aria-live="polite"></div>
<script>{_SCRIPT}</script></html>"""

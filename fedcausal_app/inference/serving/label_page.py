"""The page on which a person labels images, by keyboard or touch."""

from fedcausal_app.inference.serving.pages import WebPage

_BODY = """<p id="progress" aria-live="polite"></p>
<p id="error" class="warning" role="alert" hidden></p>
<img id="picture" alt="The image, as the model reads it" hidden>
<div id="done" hidden><p>Stop the server with Ctrl-C, and calibrate the model:</p>
<pre id="command"></pre></div>
<div id="classes"></div>
<div><button id="skip" hidden>Skip <kbd>S</kbd></button>
<button id="undo" disabled>Undo <kbd>U</kbd></button></div>
<p class="soft">Each answer is saved at once. Skip only what you cannot judge: leaving out the hard
images makes the model look better than it is.</p>
"""
_STYLE = """
#picture { display: block; width: min(100%, 55vh); margin: 0 auto; }
div:has(> button) { display: flex; flex-wrap: wrap; gap: .5rem; margin: .6rem 0; }
#classes button { flex: 1 1 8rem; font-weight: 600; }
kbd { color: #505b6a; border: 1px solid #aab2bd; border-radius: .2rem; padding: 0 .3rem; }
pre { white-space: pre-wrap; background: #f2f4f7; padding: .6rem .9rem; }
"""
_SCRIPT = """
const KEYS = [..."1234567890"];
let state, isBusy = false;

async function update(path, fields) {
  if (isBusy) return;  // or a second key would label an image that was not yet seen
  isBusy = true;
  try {
    const body = fields && JSON.stringify({...fields, step: state.step});
    state = await call(path, fields && {method: "POST", body});
    await show();
    element("error").hidden = true;
  } catch (error) {
    element("error").textContent = (fields ? "That was not saved. " : "") + error.message;
    element("error").hidden = false;
  }
  isBusy = false;
}

async function show() {
  const {classes, labelled, count, picture, last} = state;
  const previous = last === null ? "" : ` The last one was ${last || "skipped"}.`;
  element("progress").textContent = picture
    ? `Image ${labelled + 1} of ${count}.${previous}`
    : `Done. You have labelled ${labelled} ${labelled === 1 ? "image" : "images"}.`;
  element("command").textContent = state.command;
  element("done").hidden = Boolean(picture);
  for (const id of ["picture", "classes", "skip"]) element(id).hidden = !picture;
  element("undo").disabled = last === null;
  if (!element("classes").children.length) classes.forEach((label, number) => {
    const button = add(element("classes"), "button", label + " ");
    if (KEYS[number]) add(button, "kbd", KEYS[number]);
    button.onclick = () => update("answer", {label});
  });
  if (picture) await Object.assign(element("picture"), {src: picture}).decode();
}

const refresh = () => update("state");
element("skip").onclick = () => update("answer", {label: ""});
element("undo").onclick = () => update("undo", {});
document.onkeydown = event => {
  const isTyping = event.target === element("token");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const id = {s: "skip", u: "undo", backspace: "undo"}[key];
  const button = id ? element(id) : element("classes").children[KEYS.indexOf(key)];
  if (button?.offsetParent) button.click();
};
"""
PAGE = WebPage("Label images", _BODY, _STYLE, _SCRIPT)

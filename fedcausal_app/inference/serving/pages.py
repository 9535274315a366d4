"""What both pages share: the frame, the token's field, and how they call the server.

They are in Python files, because a Flower app bundle takes no HTML. They load nothing else.
"""

import base64
import hashlib
from typing import NamedTuple

from fastapi.responses import HTMLResponse

_SCRIPT = """
const element = id => document.getElementById(id);

function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  child.className = className;
  return child;
}

// The server's JSON. Throws an error whose message is for the person at the page.
async function call(path, {seconds = 20, headers = {}, ...options} = {}) {
  const token = element("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("That is not the token. Check it, and enter it again.");
  if (token) headers.Authorization = "Bearer " + token;
  let response, text;
  try {
    const signal = AbortSignal.timeout(1000 * seconds);
    response = await fetch(path, {...options, headers, signal});
    text = await response.text();
  } catch (error) {
    throw new Error(error.name === "TypeError"
      ? "The server cannot be reached. It may have been stopped: start it, and try again."
      : `The server did not answer within ${seconds} seconds. It may be busy: try again.`);
  }
  if (response.status === 401) {
    element("sign-in").hidden = false;
    throw new Error(token ? "That is not the token. Check it, and enter it again."
      : "Enter the token above. Whoever runs this server has it.");
  }
  if (!response.headers.get("Content-Type")?.includes("json")) {  // as from a proxy
    throw new Error(response.status === 413 ? "The file is too large for the server's proxy."
      : `The server cannot be reached (error ${response.status}). It may have been stopped.`);
  }
  const reply = JSON.parse(text);
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

element("sign-in").onsubmit = event => { event.preventDefault(); element("token").blur(); };
element("token").onchange = () => refresh();
"""
_STYLE = """
* { box-sizing: border-box; }
[hidden] { display: none !important; }
body { font: 1rem/1.5 system-ui, sans-serif; color: #1c2430; max-width: 40rem; margin: 1rem auto;
  padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; margin: 0; }
p { margin: .4rem 0; }
button, input { font: inherit; max-width: 100%; }
button { min-height: 2.75rem; padding: 0 1rem; touch-action: manipulation; }
.soft { color: #505b6a; }
.warning { border-left: .3rem solid #d55e00; background: #fdf4ec; padding: .4rem .8rem; }
"""


class WebPage(NamedTuple):
    """One page's own parts. Its script defines `refresh`, which runs first and at a new token."""

    title: str
    body: str
    style: str
    script: str

    def response(self, needs_token: bool) -> HTMLResponse:
        """The whole page, under a policy that lets only its own script run."""
        script = f"{_SCRIPT}{self.script}refresh();"
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = (
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
            "img-src data:; connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
        )
        html = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{self.title}</title><link rel="icon" href="data:,"><style>{_STYLE}{self.style}</style>
<h1>{self.title}</h1>
<form id="sign-in" {"" if needs_token else "hidden"}>
<p><label>Token <input id="token" type="password"></label> <button>Use it</button></p></form>
{self.body}<script>{script}</script></html>"""
        return HTMLResponse(html, headers={"Content-Security-Policy": policy})

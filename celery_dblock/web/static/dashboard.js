// Refreshes a page's live parts, and previews an entry while it is typed. Every page also works without this.

const SHORTEST_REST = 3000;
const REST_FOR_EACH_MILLISECOND = 10; // A store that is slow to answer is asked less often.
const PATIENCE = 30000;
const PAUSE_IN_TYPING = 250;

async function fetchPage(address, options = {}) {
  const headers = { "X-Dblock-Refresh": "yes" };
  const response = await fetch(address, { headers, signal: AbortSignal.timeout(PATIENCE), ...options });
  return { status: response.status, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

// What a link or a button does tells it from the others, wherever a refresh moves it.
function purposeOf(control) {
  return control.getAttribute("href") ?? control.form?.getAttribute("action");
}

function replace(part, fresh) {
  const selection = getSelection();
  const isBeingCopied = !selection.isCollapsed && selection.containsNode(part, true);
  if (!fresh || isBeingCopied || part.innerHTML === fresh.innerHTML) return;
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const alike = () => [...part.querySelectorAll("a, button")].filter((each) => purposeOf(each) === purposeOf(focused));
  const index = focused ? alike().indexOf(focused) : 0;
  part.replaceChildren(...fresh.childNodes);
  if (focused) {
    part.tabIndex = -1;
    (alike()[index] ?? alike()[0] ?? part).focus({ preventScroll: true });
  }
}

function keepRefreshing(parts) {
  const label = document.getElementById("refreshing");
  const [box, stale] = [label.querySelector("input"), document.getElementById("stale")];
  let shownAt = new Date();
  let isPressed = false;

  function warn(cause) {
    const text = cause && `${cause} This page is from ${shownAt.toISOString().slice(11, 19)} UTC, and keeps trying.`;
    stale.className = text && "message bad";
    if (stale.textContent !== text) stale.textContent = text;
  }

  async function refresh() {
    const { status, page } = await fetchPage(location.href);
    if (document.getElementById("outage")) {
      if (status !== 503) location.reload();
    } else if (status === 503) {
      warn("The store is not answering.");
    } else if (!page.getElementById(parts[0].id)) {
      warn(status === 403 ? "You are no longer allowed to see this." : "The dashboard has not sent this page.");
    } else if (box.checked && !isPressed) {
      parts.forEach((part) => replace(part, page.getElementById(part.id)));
      shownAt = new Date();
      warn("");
    }
  }

  async function loop() {
    const began = performance.now();
    if (box.checked && !document.hidden) await refresh().catch(() => warn("The dashboard is not answering."));
    const rest = REST_FOR_EACH_MILLISECOND * (performance.now() - began);
    setTimeout(loop, Math.min(Math.max(rest, SHORTEST_REST), PATIENCE / 2));
  }

  // A click is lost if its button is replaced while it is pressed.
  addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isPressed = false));
  label.hidden = false;
  setTimeout(loop, SHORTEST_REST);
}

function keepPreviewing(form) {
  let timer;
  let latest = 0;

  async function preview() {
    const [number, body] = [++latest, new URLSearchParams(new FormData(form))];
    body.set("preview", "yes");
    const answer = await fetchPage(form.getAttribute("action"), { method: "POST", body }).catch(() => null);
    const [shown, fresh] = [document, answer?.page].map((page) => page?.getElementById("preview"));
    if (number === latest) shown.replaceChildren(...(fresh?.childNodes ?? ["The dashboard has not sent a preview."]));
  }

  form.addEventListener("input", (event) => {
    if (!["schedule", "timezone"].includes(event.target.name)) return;
    clearTimeout(timer);
    timer = setTimeout(preview, PAUSE_IN_TYPING);
  });
}

// A long action shows that it is under way, and a second click does not cut its answer off.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});
addEventListener("pageshow", () => [...document.forms].forEach((form) => (form.ariaBusy = null)));

const parts = [...document.querySelectorAll("[data-live]")];
if (parts.length) keepRefreshing(parts);
document.querySelectorAll("form.previewed").forEach(keepPreviewing);

// Fetches this page again and swaps in the parts that have changed. The broker does all rendering.
"use strict";

async function refresh() {
  // Not `location.href`: fetch refuses an address that holds a user and password.
  const address = location.origin + location.pathname + location.search;
  const reply = await fetch(address, { signal: AbortSignal.timeout(8000) });
  if (!reply.ok) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const selection = getSelection();
  for (const shown of document.querySelectorAll("[data-live]")) {
    const next = page.getElementById(shown.id);
    const isBeingCopied = !selection.isCollapsed && selection.containsNode(shown, true);
    if (!shown.isEqualNode(next) && !isBeingCopied) shown.replaceWith(next.cloneNode(true));
  }
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("lost").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, 2000);
}

setTimeout(keepFresh, 2000);

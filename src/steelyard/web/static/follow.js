// Keeps a page of open submissions up to date, without moving the focus, a selection or the scroll.
const SECONDS = 5;
const main = document.querySelector("main");
let shown = null;

// What tells a control from the others on the page, wherever its row has moved to.
const nameOf = (control) =>
  [control.tagName, control.getAttribute("href") ?? control.ariaLabel ?? control.textContent].join();

function show(page) {
  const controls = () => [...main.querySelectorAll("a, button, summary, [tabindex]")];
  const named = (name) => controls().filter((control) => nameOf(control) === name);
  const focused = controls().includes(document.activeElement) ? nameOf(document.activeElement) : null;
  const place = named(focused).indexOf(document.activeElement);
  const scrolled = controls().filter((one) => one.scrollLeft).map((one) => [nameOf(one), one.scrollLeft]);
  main.replaceChildren(...page.querySelector("main").childNodes);
  for (const [name, left] of scrolled) named(name)[0]?.scrollTo({ left });
  if (focused) {
    main.tabIndex = -1; // for when the control is gone, as Withdraw is at the end
    (named(focused)[place] ?? named(focused)[0] ?? main).focus({ preventScroll: true });
  }
}

async function follow() {
  shown ??= main.innerHTML;
  if (!document.hidden && getSelection().isCollapsed) {
    const reply = await fetch(location.href).catch(() => null); // the server may be restarting
    const text = reply?.ok && (await reply.text().catch(() => null));
    const page = text && new DOMParser().parseFromString(text, "text/html");
    if (page?.querySelector("main")) {
      const fresh = page.querySelector("main").innerHTML;
      if (fresh !== shown) show(page);
      shown = fresh;
      if (!page.querySelector("script[data-follow]")) return;
    }
  }
  setTimeout(follow, SECONDS * 1000);
}

setTimeout(follow, SECONDS * 1000);

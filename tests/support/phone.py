"""A phone's screen and finger, for pages in a real browser."""

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}

_FAULTS = """charts => charts.flatMap(chart => {
  const frame = chart.querySelector(".main-svg").getBoundingClientRect();
  const faults = frame.left < 0 || frame.right > innerWidth ? ["is wider than the screen"] : [];
  const texts = [...chart.querySelectorAll("text")].filter(text => text.textContent.trim());
  for (const text of texts) {
    const box = text.getBoundingClientRect();
    if (box.left < frame.left - 1 || box.right > frame.right + 1
        || box.top < frame.top - 1 || box.bottom > frame.bottom + 1)
      faults.push(`cuts ${text.textContent}`);
    if (parseFloat(getComputedStyle(text).fontSize) < 9) faults.push(`shrinks ${text.textContent}`);
  }
  const labels = texts.filter(text => text.closest("[class$=tick], .legend, [class$=title]"));
  const boxes = labels.map(text => text.getBoundingClientRect());
  boxes.forEach((a, i) => boxes.slice(0, i).forEach((b, j) => {
    if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2)
      faults.push(`has ${labels[i].textContent} over ${labels[j].textContent}`);
  }));
  return faults.map(fault => `${chart.ariaLabel} ${fault}`);
})"""


def chart_faults(page):
    """Unfolds a page, and lists each label of its charts that is cut, tiny or covered."""
    page.locator("details.fold").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    page.wait_for_function(
        "[...document.querySelectorAll('.chart')].every(c => c.dataset.drawn == c.clientWidth)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    return page.locator(".chart").evaluate_all(_FAULTS)


def swipe_scrolls(chart):
    """Drags a finger down a chart, and tells whether the page moved while the axes stayed."""
    page, axes = chart.page, "c => [c.layout.xaxis.range, c.layout.yaxis.range]"
    area = chart.locator(".nsewdrag").first
    area.evaluate("area => area.scrollIntoView({block: 'center'})")
    box, before, top = area.bounding_box(), chart.evaluate(axes), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    touch = page.context.new_cdp_session(page)
    for kind, step in (("touchStart", 0), *(("touchMove", n) for n in (1, 2, 3, 3))):
        points = [{"x": x + 4 * step, "y": y + 25 * step}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("scrollY") < top - 20 and chart.evaluate(axes) == before

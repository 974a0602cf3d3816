// These are the small parts that several sections of the page show.
const Parts = (() => {
  const button = (label, onclick, more = {}) => make("button", { type: "button", onclick, ...more }, label);
  const opener = (variant) => button(variant.name, () => Page.open(variant), { className: "name" });
  const note = (...children) => make("p", { className: "note" }, ...children);
  const warning = (text) => make("p", { className: "warning" }, text);
  const link = (href, ...children) => make("a", { href, target: "_blank", rel: "noopener" }, ...children);
  const estimate = (text) => make("span", { className: "estimate" }, text);
  const pairs = (list) => list.filter(([, value]) => value).map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value)));

  // Pressing a term shows its explanation, which works by touch and by keyboard too.
  function explained(label, explanation, className = "term") {
    const element = button(label, null, { className });
    element.dataset.explanation = explanation;
    return element;
  }

  const term = (key, label = key) => (Object.hasOwn(DATA.terms, key) ? explained(label, DATA.terms[key]) : label);

  function explain(element) {
    const tip = $("explanation"), { left, top, bottom } = element.getBoundingClientRect();
    tip.textContent = element.dataset.explanation;
    tip.showPopover();
    const below = bottom + tip.offsetHeight + 8 <= innerHeight || top < tip.offsetHeight + 8;
    tip.style.left = `${Math.max(8, Math.min(left, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${scrollY + (below ? bottom + 6 : top - tip.offsetHeight - 6)}px`;
  }

  // A verdict that rests on RAM which the reader has not given says so, and is not green. Nor is one with a `caution`.
  function verdict(fit, caution = false) {
    const open = fit.ramNeeded && !fit.setup.ramGib && fit.verdict !== "does not fit";
    const label = fit.verdict + (open ? ` if ${Words.memory(fit.ramNeeded)} of RAM is free` : "");
    return explained(label, DATA.terms[fit.verdict], `verdict ${open || caution ? "tight" : fit.verdict.replaceAll(" ", "-")}`);
  }

  function rate(speeds, test) {
    if (speeds.source === "measured" && test !== "ceiling") return make("span", { className: "measured" }, `${speeds[test].toFixed(1)} t/s, measured`);
    return estimate(`${Words.rate(speeds[test])} t/s`);
  }

  async function copy(element, text) {
    const label = (element.dataset.label ??= element.textContent);
    try {
      await navigator.clipboard.writeText(text);
      element.textContent = "Copied";
    } catch {
      prompt("The browser allows no copying here. Copy it yourself:", text);
    }
    setTimeout(() => (element.textContent = label), 1500);
  }

  const command = (text) => make("div", { className: "command" }, make("code", {}, text), button("Copy", ({ target }) => copy(target, text)));

  // The first cell of each row names it, and stays in view while the table scrolls sideways.
  function table(label, titles, rows) {
    const head = make("thead", {}, make("tr", {}, titles.map((title) => make("th", { scope: "col" }, title))));
    const body = make("tbody", {}, rows.map(([name, ...cells]) => make("tr", {}, make("th", { scope: "row" }, name), cells.map((cell) => make("td", {}, cell)))));
    return make("div", { className: "scroll", tabIndex: 0, role: "region", ariaLabel: label }, make("table", {}, head, body));
  }

  // Say of each table that is wider than its box that it scrolls, and keep the focus from going under its first column.
  function markScrolling() {
    for (const box of document.querySelectorAll(".scroll")) {
      if (!box.previousElementSibling?.matches(".scroll-hint")) box.before(make("p", { className: "note scroll-hint" }, "Scroll the table sideways for more →"));
      box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
      box.style.scrollPaddingLeft = `${box.querySelector("th").offsetWidth + 8}px`;
    }
  }

  return { button, command, copy, estimate, explain, explained, link, markScrolling, note, opener, pairs, rate, table, term, verdict, warning };
})();

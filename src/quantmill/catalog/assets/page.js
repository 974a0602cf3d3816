// This joins the parts: every choice goes through `change`, which records it in the address and draws everything anew.
const Page = (() => {
  let typed = State.read(location.hash), view, editing = null, pause;
  const PAUSE_MS = 1500;

  function show() {
    view = State.resolve(typed);
    Choices.show(view);
    Choices.setOptions($("text"), view.model.texts.map(({ name, label }) => [name, label]));
    $("text").value = view.text?.name;
    $("text").parentElement.hidden = view.model.texts.length < 2;
    $("test").value = view.test;
    const pick = Answer.show(view), { variants } = view.model;
    const loaded = variants.filter((variant) => variant.files[view.server.name]), smallest = loaded.sort((a, b) => a.bytes - b.bytes)[0];
    const variant = view.variant ?? variants.find(({ name }) => name === pick?.name) ?? smallest ?? variants[0];
    Case.show(view, pick);
    Tables.show(view, pick);
    Details.show(view, variant);
    Charts.quality(view, pick);
    Charts.speed(view);
    Charts.bits(view.model, variant);
    Parts.markScrolling();
  }

  // The keys that are typed into one `field` make one step of the browser's history, until a pause, Enter or a fresh start.
  function change(changes, field = null) {
    const dropped = Object.fromEntries(view.ignored.map((part) => [part.split("=")[0], null]));
    const before = State.write(typed);
    typed = { ...typed, ...dropped, unknown: [], ...changes };
    if (State.write(typed) !== before) {
      history[field && field === editing ? "replaceState" : "pushState"](null, "", State.write(typed));
      editing = field;
      clearTimeout(pause);
      pause = setTimeout(() => (editing = null), PAUSE_MS);
    }
    show();
  }

  function open(variant) {
    change({ variant: variant.name });
    $("details").focus({ preventScroll: true });
    $("details").scrollIntoView();
  }

  function setTheme(dark) {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    $("theme").textContent = dark ? "Light" : "Dark";
  }

  function start() {
    document.addEventListener("input", ({ target }) => change(Choices.changesOf(target, view), target.matches("input") ? target.id : null));
    for (const event of ["focusout", "change"]) document.addEventListener(event, () => (editing = null));
    document.addEventListener("beforeinput", ({ target }) => {
      if (target.selectionStart !== target.selectionEnd) editing = null;
    });
    document.addEventListener("click", ({ target }) => target.dataset.explanation && Parts.explain(target));
    addEventListener("popstate", () => {
      [typed, editing] = [State.read(location.hash), null];
      show();
    });
    let width = innerWidth; // A phone also resizes when its keyboard opens, and nothing needs drawing then.
    addEventListener("resize", () => width !== (width = innerWidth) && show());
    $("add-device").onclick = () => change({ rows: [...typed.rows, { ...typed.rows.at(-1), count: "1" }] });
    $("to-choices").onclick = () => {
      $("which").focus({ preventScroll: true });
      $("which").scrollIntoView();
    };
    $("share").onclick = () => Parts.copy($("share"), new URL(State.write(typed), location.href).href);
    const prefersDark = matchMedia("(prefers-color-scheme: dark)");
    prefersDark.onchange = () => setTheme(prefersDark.matches);
    $("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
    setTheme(prefersDark.matches);
    show();
  }

  return { change, open, start, get view() { return view; } };
})();

Page.start();

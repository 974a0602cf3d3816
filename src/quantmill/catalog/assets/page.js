(() => {
  const $ = (id) => document.getElementById(id);
  const fill = (id, ...children) => $(id).replaceChildren(...children);
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const badge = (verdict) => make("span", { className: `verdict ${verdict.replaceAll(" ", "-")}` }, verdict);
  const terms = (pairs) => pairs.filter(([, value]) => value).map(([term, value]) => make("div", {}, make("dt", {}, term), make("dd", {}, value)));
  const options = (select, labels, chosen) => select.replaceChildren(...labels.map((label) => new Option(label, label, false, label === chosen)));
  let state = State.read(location.hash);

  function speed(speeds, test) {
    if (speeds.source === "measured") return make("span", { className: "measured" }, `${speeds[test].toFixed(1)} t/s, measured`);
    const title = speeds.source === "scaled" ? "Estimated from a measurement at another depth" : "Estimated";
    return make("span", { className: "estimate", title }, `${Words.rate(speeds[test])} t/s`);
  }

  // Return the files that the chosen engine can run, best first. vLLM takes the source's own weights, and compressed-tensors variants.
  function offered({ model, setup }) {
    if (!model.anatomy) return [];
    if (setup.engine !== "vllm") return model.ranking.map((name) => model.variants.find((variant) => variant.name === name));
    const served = model.served.map(([name, sizes]) => ({ ...model.variants.find((variant) => variant.name === name), sizes, timings: [] }));
    return [{ name: "the source's safetensors", path: model.source, sizes: model.safetensors, timings: [], divergence: {}, flags: [], isSource: true }, ...served].filter(({ sizes }) => sizes);
  }

  const onEngine = (model, variant) => (state.setup.engine === "vllm" ? offered({ ...state, model }).find(({ name }) => name === variant?.name) : variant);

  function recommend() {
    const { model, setup } = state, ranked = offered(state), where = `${Model.describe(setup.devices)} with ${Words.count(setup.context)} tokens`;
    if (!ranked.length) return { reason: `This model has no finished file for ${setup.engine} that passes its gates. The table below says why.` };
    if (Model.problem(model.anatomy, setup)) return { reason: Model.problem(model.anatomy, setup) };
    const variant = ranked.find((other) => Model.fits(model.anatomy, other.sizes, setup));
    if (variant) {
      const better = ranked[ranked.indexOf(variant) - 1], quantized = variant.method !== "reference" ? " quantized" : "";
      const rank = Object.keys(variant.divergence).length ? `Of the${quantized} files that fit ${where}, it is the closest to the original.` : `It is the largest${quantized} file that fits ${where}.`;
      const reason = variant.isSource ? `vLLM serves the original weights, and they fit ${where}.` : rank;
      const lack = better && (Model.problem(model.anatomy, setup, better.sizes) ? "does not run on these GPUs" : "needs more memory");
      return { variant, setup, reason: reason + (better ? ` The next better one, ${better.name}, ${lack}.` : "") };
    }
    const smallest = ranked.reduce((a, b) => (b.sizes.file_bytes < a.sizes.file_bytes ? b : a));
    const [nearest] = Model.suggestions(model.anatomy, smallest, setup, []);
    return { ...nearest, reason: `Nothing fits ${where}. ${nearest ? `The smallest file does with ${nearest.change}.` : "No single change is enough."}` };
  }

  function showChoices() {
    const { model, setup } = state, current = Model.describe(setup.devices);
    const machines = new Map([...DATA.machines.map((names) => names.map(State.device)), ...DATA.devices.map((device) => [device]), setup.devices].map((some) => [Model.describe(some), some]));
    options($("model"), DATA.models.map(({ name }) => name), model.name);
    options($("gpu"), [...machines.keys()], current);
    $("gpu").onchange = (event) => change({ devices: machines.get(event.target.value), gpuLayers: null, cpuExperts: 0 });
    const usual = [2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144].filter((tokens) => tokens <= (model.anatomy?.native_context || Infinity));
    const contexts = [...new Set([...usual, ...DATA.contexts, setup.context])].sort((a, b) => a - b);
    fill("context", ...contexts.map((tokens) => new Option(`${Words.count(tokens)} tokens`, tokens, false, tokens === setup.context)));
    options($("engine"), Object.keys(DATA.caches), setup.engine);
    options($("cache"), DATA.caches[setup.engine].map(([kind]) => kind), setup.cache);
    Object.entries({ tokens: setup.context, sequences: setup.sequences, "cpu-experts": setup.cpuExperts, "gpu-layers": setup.gpuLayers ?? "" }).forEach(([id, value]) => ($(id).value = value));
    $("cpu-experts").parentElement.hidden = !model.anatomy?.experts && !setup.cpuExperts;
    showDevices();
  }

  // Rows are kept and not made anew, so that the keyboard's focus stays where it is.
  function showDevices() {
    const { devices } = state.setup, list = $("devices");
    while (list.children.length > devices.length) list.lastChild.remove();
    while (list.children.length < devices.length) list.append($("device-row").content.firstElementChild.cloneNode(true));
    devices.forEach((device, index) => {
      const [select, memory, remove] = list.children[index].querySelectorAll("select, input, button");
      const put = (other) => change({ devices: devices.map((old, i) => (i === index ? other : old)) });
      options(select, [...new Set([...DATA.devices.map(({ name }) => name), device.name])], device.name);
      select.onchange = () => put(State.device(select.value));
      memory.value = device.memory_gib;
      memory.onchange = () => memory.reportValidity() && put(State.withMemory(device, memory.valueAsNumber));
      remove.disabled = devices.length === 1;
      remove.onclick = () => {
        change({ devices: devices.filter((_, i) => i !== index) });
        $("add-device").focus();
      };
    });
    $("add-device").disabled = devices.length >= 16;
  }

  function showRecommendation({ variant, setup, reason }) {
    const { anatomy } = state.model, fit = variant && Model.assess(anatomy, variant, setup), kld = variant?.divergence[$("corpus").value];
    fill("pick", ...(variant ? [variant.name, " ", badge(fit.verdict)] : ["No file to run"]));
    fill("reason", reason);
    fill("pick-figures", ...terms(variant ? [
      ["File", Words.size(variant.sizes.file_bytes)], ["KLD", kld?.kld.toPrecision(3)], ["Same top token", kld && `${(100 * kld.top1).toFixed(1)}%`],
      ["Memory", make("span", { className: "estimate" }, `~${Words.memory(...fit.total)}`)], ["Decode", speed(fit.speeds, "decode")],
    ] : []));
    fill("command", fit?.command ?? "");
    $("command").parentElement.hidden = !fit;
    const warnings = state.ignored.map((part) => `This catalog has nothing for the link's ${part}, so the default is shown.`);
    if (anatomy && !anatomy.vouched) warnings.push("quantmill cannot vouch for this architecture, so its memory and speed are guesses.");
    if (anatomy?.native_context && anatomy.native_context < state.setup.context) warnings.push(`That is beyond the model's native context of ${Words.count(anatomy.native_context)} tokens.`);
    if (state.setup.engine === "vllm") warnings.push("The figures for vLLM follow its documented defaults, and were never checked against it.");
    warnings.push(...(variant?.flags ?? []).filter(({ code }) => code === "mismatch" || code.startsWith("chat-")).map(({ message }) => `${variant.name}: ${message}.`));
    fill("warnings", ...warnings.map((warning) => make("li", {}, warning)));
  }

  function showTable(pick) {
    const { setup } = state, corpus = $("corpus").value;
    fill("table-setup", `${Model.describe(setup.devices)} at ${Words.count(setup.context)} tokens`);
    for (const row of $("variants").tBodies[0].rows) {
      const model = DATA.models[row.dataset.model], variant = model.variants[row.dataset.variant], found = variant.divergence[corpus];
      if ((row.hidden = $("only").checked && model !== state.model)) continue;
      const file = onEngine(model, variant), fit = file?.sizes && !Model.problem(model.anatomy, setup, file.sizes) ? Model.assess(model.anatomy, file, setup) : null;
      const set = (name, value, ...content) => {
        const cell = row.querySelector(`[data-column=${name}]`);
        cell.dataset.value = value ?? "";
        cell.replaceChildren(...(value === undefined ? [] : content));
      };
      const runs = fit && fit.verdict !== "does not fit" ? fit : null;
      set("kld", found?.kld, `${found?.kld ? found.kld.toPrecision(3) : 0}`, found?.kld_stderr ? make("small", {}, ` ± ${found.kld_stderr.toPrecision(2)}`) : "");
      set("top1", found?.top1, `${(100 * found?.top1).toFixed(1)}%`);
      set("fit", fit ? ["headroom", "fits", "tight", "does not fit"].indexOf(fit.verdict) : undefined, fit && badge(fit.verdict));
      set("decode", runs?.speeds.decode, runs && speed(runs.speeds, "decode"));
      row.querySelector(".dominated").textContent = Object.hasOwn(variant.dominated_by, corpus) ? `dominated by ${variant.dominated_by[corpus]}` : "";
      row.querySelector(".star").hidden = model !== state.model || variant.name !== pick?.name;
    }
    sortTable();
  }

  function sortTable() {
    const header = $("variants").querySelector("[aria-sort]"), body = $("variants").tBodies[0], focused = document.activeElement;
    if (!header) return;
    const sign = header.ariaSort === "ascending" ? 1 : -1, value = (row) => row.cells[header.cellIndex].dataset.value ?? "";
    const order = (a, b) => (a === "" || b === "" ? (a === "") - (b === "") : sign * ("text" in header.dataset ? a.localeCompare(b, "en", { numeric: true }) : a - b));
    body.append(...[...body.rows].sort((a, b) => order(value(a), value(b))));
    focused.focus({ preventScroll: true });
  }

  function showCalculator(variant) {
    const { model, setup } = state, files = setup.engine === "vllm" ? offered(state) : model.variants;
    options($("variant"), files.map(({ name }) => name), variant.name);
    const problem = !files.length ? "vLLM runs none of this model's files." : variant.sizes ? Model.problem(model.anatomy, setup, variant.sizes) : variant.quantization ? "llama.cpp does not run safetensors." : "This variant has no file.";
    fill("problem", problem ?? "");
    if (($("result").hidden = Boolean(problem))) return;
    const fit = Model.assess(model.anatomy, variant, setup), longest = Model.longestContext(model.anatomy, variant.sizes, setup);
    const scale = Math.max(...fit.shares.map((share) => Math.max(share.capacity ?? 0, share.weights + share.cache + share.working[1])));
    fill("bars", ...fit.shares.map((share) => {
      const [low, high] = share.working, fixed = share.weights + share.cache, percent = (bytes) => `${(100 * bytes) / scale}%`;
      const parts = Object.entries({ weights: share.weights, cache: share.cache, working: low, uncertain: high - low });
      const bar = make("div", { className: "bar", ariaHidden: "true" }, ...parts.map(([className, bytes]) => make("i", { className, style: `width:${percent(bytes)}` })));
      if (share.capacity) bar.append(make("b", { style: `left:${percent(share.capacity)}` }));
      const title = make("p", {}, make("strong", {}, share.capacity ? share.device.name : "Host memory"), ` ${Words.memory(fixed + low, fixed + high)}`, share.capacity ? ` of ${Words.memory(share.capacity)} usable` : "");
      return make("div", {}, title, bar, make("small", {}, `${share.span[1] - share.span[0]} layers · weights ${Words.memory(share.weights)} · cache ${Words.memory(share.cache)} · working memory ${Words.memory(low, high)}`));
    }));
    fill("figures", ...terms([
      ["Verdict", badge(fit.verdict)], ["KV cache", Words.memory(fit.kv)], ["Recurrent state", fit.recurrent && Words.memory(fit.recurrent)], ["Longest context", longest ? Words.count(longest) : "none"],
      ["Decode", speed(fit.speeds, "decode")], ["Bandwidth ceiling", speed({ ...fit.speeds, source: "estimated" }, "ceiling")], ["Prefill", speed(fit.speeds, "prefill")],
    ]));
    fill("own-command", fit.command);
    const nearest = ["headroom", "fits"].includes(fit.verdict) ? [] : Model.suggestions(model.anatomy, variant, setup, offered(state));
    fill("suggestions", ...(nearest.length ? ["It fits with "] : []), ...nearest.map((found) => make("button", {
      type: "button",
      onclick: () => {
        change(found.setup, { variant: model.variants.includes(found.variant) ? found.variant : null });
        $("variant").focus();
      },
    }, found.variant === variant ? found.change : `${found.change}: ${found.variant.name}`)));
  }

  function showDetails(variant) {
    const { model } = state, code = (text) => text && make("code", {}, text), runs = [...(variant.speed ?? []), ...(variant.source_speed ?? []).map((run) => ({ ...run, note: "the source, for comparison" }))];
    const corpus = (name) => (Object.hasOwn(model.corpora, name) ? `${name}: ${model.corpora[name].samples} windows of ${model.corpora[name].length} tokens, SHA-256 ${model.corpora[name].sha256}` : name);
    fill("details-name", variant.name);
    fill("provenance", ...terms([
      ["Failed in", variant.error], ["Source", model.source], ["Revision", code(model.commit) ?? "a local folder, pinned by its hashes in the lock file"], ["Method", variant.method],
      ["Calibrated on", variant.calibration && corpus(variant.calibration)], ...Object.keys(variant.divergence).map((name) => ["Scored on", corpus(name)]),
      ["Engine", variant.engine && Words.engine(variant.engine)], ["File", code(variant.path)], ["SHA-256", code(variant.sha256)],
      ["Tensors", Object.entries(variant.tensor_types ?? {}).map(([kind, count]) => `${count} ${kind}`).join(", ")], ...variant.flags.map(({ code: flag, message }) => [`Flag: ${flag}`, message]),
    ]));
    const answer = (sample) => make("samp", {}, sample.answer, make("small", {}, sample.stopped ? "" : " (it did not stop)"));
    fill("samples", ...terms((variant.chat?.samples ?? []).map((sample) => [`Asked: ${sample.prompt}`, answer(sample)])));
    $("timings").hidden = !runs.length;
    const rate = (run, test) => `${run[`${test}_tps`].toFixed(1)} ± ${run[`${test}_stdev_tps`].toFixed(1)}${run.fastest.includes(test) ? ", fastest" : ""}`;
    $("timings").querySelector("tbody").replaceChildren(...[...runs].sort((a, b) => a.depth - b.depth).map((run) => {
      const peaks = [[run.peak_ram_bytes, "RAM"], [run.peak_gpu_bytes, "GPU"]].filter(([bytes]) => bytes).map(([bytes, where]) => `${Words.memory(bytes)} ${where}`);
      const notes = [run.note, run.hardware.offload && "partly on the CPU", run.engine.missing_cpu_features.length && `a slow build without ${run.engine.missing_cpu_features.join(", ")}`].filter(Boolean);
      const figures = [Words.count(run.depth), rate(run, "prefill"), rate(run, "decode"), peaks.join(", ")].map((text) => make("td", {}, text));
      return make("tr", {}, make("td", { className: "text" }, Words.machine(run), make("small", {}, notes.join("; "))), make("td", { className: "text" }, Words.settings(run.settings)), ...figures);
    }));
  }

  function show() {
    const { model, setup } = state, corpora = [...new Set(model.variants.flatMap((variant) => Object.keys(variant.divergence)))];
    options($("corpus"), corpora, $("corpus").value);
    $("corpus").parentElement.hidden = corpora.length < 2;
    const pick = recommend(), variant = onEngine(model, state.variant) ?? pick.variant ?? (setup.engine === "vllm" ? offered(state)[0] : null) ?? model.variants[0];
    showChoices();
    showRecommendation(pick);
    showTable(pick.variant);
    document.querySelectorAll(".accuracy").forEach((section) => (section.hidden = DATA.models[section.dataset.model] !== model));
    showCalculator(variant);
    showDetails(variant);
    fill("speed-setup", Model.describe(setup.devices));
    const usable = model.anatomy && setup.engine !== "vllm" && !Model.problem(model.anatomy, setup);
    Charts.quality(model, $("corpus").value);
    Charts.speed(model, variant, $("test").value, setup.context, (other, depth) => (
      usable && Model.fits(model.anatomy, other.sizes, setup) ? Model.speeds(model.anatomy, other, setup, Model.place(model.anatomy, other.sizes, setup), depth) : null
    ));
    Charts.bits(model, variant);
  }

  function change(setup, rest = {}) {
    state = { ...state, ignored: [], ...rest, setup: { ...state.setup, ...setup } };
    history.replaceState(null, "", State.write(state));
    show();
  }

  async function copy(button, text) {
    const label = (button.dataset.label ??= button.textContent);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      prompt("The browser allows no copying here. Copy it yourself:", text);
    }
    setTimeout(() => (button.textContent = label), 1500);
  }

  function setTheme(dark) {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    $("theme").textContent = dark ? "Light" : "Dark";
  }

  const choose = (model, variant) => change(model === state.model ? {} : { cpuExperts: 0, gpuLayers: null }, { model, variant });
  $("model").onchange = (event) => choose(DATA.models[event.target.selectedIndex], null);
  $("variant").onchange = (event) => choose(state.model, state.model.variants.find(({ name }) => name === event.target.value) ?? null);
  $("context").onchange = (event) => change({ context: Number(event.target.value) });
  $("engine").onchange = (event) => change({ engine: event.target.value, cache: "f16", cpuExperts: 0, gpuLayers: null });
  $("cache").onchange = (event) => change({ cache: event.target.value });
  for (const [id, key] of Object.entries({ tokens: "context", sequences: "sequences", "cpu-experts": "cpuExperts", "gpu-layers": "gpuLayers" })) {
    $(id).onchange = ({ target }) => target.reportValidity() && change({ [key]: target.value === "" ? null : target.valueAsNumber });
  }
  $("add-device").onclick = () => change({ devices: [...state.setup.devices, state.setup.devices.at(-1)] });
  $("corpus").onchange = $("test").onchange = $("only").onchange = show;
  $("share").onclick = () => {
    change({});
    copy($("share"), location.href);
  };
  document.querySelectorAll(".command button").forEach((button) => (button.onclick = () => copy(button, button.previousElementSibling.textContent)));
  $("variants").onclick = ({ target }) => {
    if (!target.matches("button")) return;
    const header = target.closest("thead th"), { model, variant } = target.closest("tr").dataset;
    if (header) {
      const order = header.ariaSort === "ascending" ? "descending" : "ascending";
      $("variants").querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      header.ariaSort = order;
      return sortTable();
    }
    choose(DATA.models[model], DATA.models[model].variants[variant]);
    $("details").focus();
  };
  $("theme").onclick = () => {
    setTheme(document.documentElement.dataset.theme !== "dark");
    show();
  };
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = () => {
    setTheme(prefersDark.matches);
    show();
  };
  addEventListener("hashchange", () => {
    state = State.read(location.hash);
    show();
  });
  setTheme(prefersDark.matches);
  show();
})();

// This is the top of the page: what tuning saves, and which file to run or what would have to change.
const Answer = (() => {
  const { button, command, estimate, link, note, opener, pairs, rate, term, verdict, warning } = Parts;
  const variantOf = (model, file) => model.variants.find(({ name }) => name === file.name);
  const hubPage = (repo, ...rest) => `https://huggingface.co/${[...repo.split("/"), ...rest].map(encodeURIComponent).join("/")}`;

  // Return the files that a runtime loads and the reader can get, best first.
  const ranked = (model, engine) => model.ranking.map((name) => variantOf(model, { name }).files[engine]).filter((file) => file?.path || file?.hub);

  // Return the best `file`, or else a `title` and the `problem` that leaves no files to choose from.
  function decide(model, setup) {
    const files = ranked(model, setup.engine), { title } = Model.serverOf(setup);
    if (!files.length) return { files, title: `No file for ${title}`, problem: `This model has no finished file that ${title} loads. The table below says why for each.` };
    const problems = files.map((file) => Model.problem(model.anatomy, setup, file.sizes));
    if (problems.every(Boolean)) return { files, title: `${title} cannot run this`, problem: problems[0] };
    return { files, file: Alternatives.best(model.anatomy, files, setup) };
  }

  function saving({ bytes, against_stock: { bytes_saved: saved, kld_ratio: ratio } }) {
    const claims = [];
    if (saved !== null) claims.push([`${Words.size(Math.abs(saved))} (${Math.round((100 * Math.abs(saved)) / (bytes + saved))}%) ${saved >= 0 ? "smaller" : "larger"}`, " than a stock file that is as close to the original."]);
    if (ratio !== null) claims.push([`${Math.round(100 * Math.abs(1 - ratio))}% ${ratio <= 1 ? "less" : "more"}`, " ", term("kld", "KLD"), " than the best stock file of its size."]);
    return claims.map(([figure, ...rest]) => make("span", { className: "claim" }, make("strong", {}, figure), rest));
  }

  function showSavings({ model }) {
    const tuned = model.variants.filter((variant) => variant.method === "tuned" && variant.format === "gguf" && variant.against_stock && variant.status === "ok" && !variant.rejected);
    $("savings").hidden = !tuned.length;
    fill("saving-list", tuned.sort((a, b) => a.bytes - b.bytes).map((variant) => (
      make("li", {}, make("span", {}, opener(variant), make("small", {}, ` ${Words.size(variant.bytes)}`)), saving(variant))
    )));
  }

  // A KLD on text that the file's calibration saw says nothing of how much the file has lost.
  const loss = (variant, text) => (variant.seen_corpora.includes(text) ? "on text that its calibration saw" : Words.loss(variant.divergence[text].kld));

  function quality(variant, text) {
    const found = variant.divergence[text];
    return [[term("kld", "KLD"), found && [Words.kld(found.kld), found.kld > 0 && make("small", {}, ` ${loss(variant, text)}`)]], [term("top1", "Same top token"), found && Words.percent(found.top1)]];
  }

  const speeds = (fit) => (fit.full ? [[term("decode", "Decode, empty context"), rate(fit.empty, "decode")], [term("decode", "Decode, full context"), rate(fit.full, "decode")]] : []);

  function speedNote(fit, setup) {
    const sources = [fit.empty.source, fit.full.source], machine = Model.describe(setup.devices);
    const host = fit.ramNeeded ? ` with RAM that gives ${setup.ramBandwidth} GB/s` : "";
    const how = sources.every((source) => source === "estimated") ? `Speeds with a ~ are estimates for ${machine}${host}. This file was not timed like this.` : `This file was timed on ${machine}, and a speed with a ~ is scaled from that.`;
    return note(how, " Memory is always an estimate.");
  }

  function downloads({ repo, files }) {
    const ggufs = files.filter((name) => name.endsWith(".gguf"));
    if (!ggufs.length) return link(hubPage(repo), repo);
    return ggufs.map((name, index) => [index > 0 && ", ", link(`${hubPage(repo, "resolve", "main", ...name.split("/"))}?download=true`, ggufs.length > 1 ? `part ${index + 1}` : name)]);
  }

  // Return how to start a file. A file that does not fit gets no command.
  function launch(file, fit, setup) {
    if (fit.verdict === "does not fit") return [];
    if (!fit.command) return [note("This file is not published, so there is no command for it.")];
    const used = fit.command.split(" ").filter((word) => Object.hasOwn(DATA.command_flags, word));
    const flags = make("details", {}, make("summary", {}, "What the flags mean"), make("ul", {}, used.map((flag) => make("li", {}, make("code", {}, flag), ` ${DATA.command_flags[flag]}.`))));
    if (!file.hub || Model.serverOf(setup).layout !== "gguf") return [command(fit.command), flags];
    const { repo, tag, files } = file.hub;
    if (files.length > 1) return [command(fit.command), flags, note("Ollama cannot fetch a file that comes in parts.")];
    return [command(fit.command), flags, note("Or in Ollama, which chooses its own context and layers, so that the verdict does not cover it:"), command(`ollama run ${Model.quote(`hf.co/${repo}:${tag ?? files[0]}`)}`)];
  }

  // Return a list of the changes after which one of these files fits, each with a button that makes it.
  function alternatives({ model, setup, text }, files, focused) {
    const found = Alternatives.find(model.anatomy, files, setup);
    if (!found.length) return [make("p", {}, "No single change is enough.")];
    const items = found.map(({ kind, change, changes, file }) => {
      const changed = { ...setup, ...changes }, fit = Model.assess(model.anatomy, file, changed), kld = variantOf(model, file).divergence[text]?.kld;
      const label = change.replace(/\d+(?= tokens)/, (tokens) => Words.count(Number(tokens))).replace("sequence", "user");
      const facts = [kld > 0 && `KLD ${Words.kld(kld)}, ${loss(variantOf(model, file), text)} · `, rate(fit.full, "decode"), " with a full context"];
      const more = kind === "offload" && !setup.ramGib && model.anatomy.experts > 0 && files.length > 1 && make("small", {}, "Give your RAM to see the best file that it holds.");
      const use = () => {
        Page.change(State.typedFor(changes));
        $(focused).focus({ preventScroll: true });
      };
      const words = make("div", {}, `With ${label}: `, make("strong", {}, file.name), " ", verdict(fit, changed), make("small", {}, facts), more);
      return make("li", {}, words, button("Use", use, { ariaLabel: `Use ${label}` }));
    });
    return [make("p", {}, "Any one of these changes is enough:"), make("ul", { className: "alternatives" }, items)];
  }

  function found(view, { file, files }) {
    const { model, setup, text } = view, variant = variantOf(model, file), fit = Model.assess(model.anatomy, file, setup);
    const above = files.slice(0, files.indexOf(file)), better = above.findLast(({ name }) => name !== "reference") ?? above[0];
    const where = Words.setup(setup), isOriginal = variant.method === "reference";
    const texts = Object.keys(variant.divergence), isProven = texts.some((name) => !variant.seen_corpora.includes(name));
    const rank = isProven ? `Of the quantized files that fit ${where}, this is the closest to the original.` : texts.length ? `This file fits ${where}.` : `This is the largest quantized file that fits ${where}.`;
    const isTight = () => Model.assess(model.anatomy, better, setup).verdict === "tight";
    const lack = better && (Model.problem(model.anatomy, setup, better.sizes) ? "does not run on these GPUs" : isTight() ? "is tight" : "needs more memory");
    const kind = isOriginal ? "It is the " : ["tuned", "stock"].includes(variant.method) && "It is a ";
    return [
      make("h3", { id: "pick" }, opener(variant), " ", verdict(fit, setup)),
      make("p", { id: "reason" }, isOriginal ? `The original weights fit ${where}.` : rank, better && [" The next better one, ", opener(variantOf(model, better)), `, ${lack}.`], kind && [" ", kind, term(variant.method), isOriginal ? "." : " file."]),
      variant.method === "tuned" && variant.against_stock && make("p", {}, saving(variant)),
      make("dl", { className: "figures" }, pairs([["File", Words.size(file.sizes.file_bytes)], ...quality(variant, text), [term("memory", "Memory"), estimate(`~${Words.memory(...fit.total)}`)], ...speeds(fit)])),
      speedNote(fit, setup),
      setup.engine === "vllm" && make("p", { id: "in-vllm" }, variant.in_vllm ?? "It has not been run in vLLM."),
      file.hub && make("p", { className: "download" }, "Download ", downloads(file.hub)),
      launch(file, fit, setup),
      variant.flags.filter(({ code }) => ["mismatch", "folded", "seen"].includes(code) || code.startsWith("chat-")).map(({ message }) => warning(`${variant.name}: ${message}.`)),
    ];
  }

  const refusal = (title, ...reason) => [make("h3", { id: "pick", className: "refusal" }, title), make("p", { id: "reason" }, reason)];

  function nothing(view, files) {
    const { model, setup } = view, usable = files.filter((file) => !Model.problem(model.anatomy, setup, file.sizes));
    const smallest = usable.reduce((a, b) => (b.sizes.file_bytes < a.sizes.file_bytes ? b : a)), fit = Model.assess(model.anatomy, smallest, setup);
    const fullest = fit.shares.filter((share) => share.capacity).reduce((a, b) => (Model.held(b, 1) / b.capacity > Model.held(a, 1) / a.capacity ? b : a));
    const surely = fit.verdict === "tight" ? "surely " : "", place = fullest.onHost ? "of RAM" : `on ${setup.devices.length > 1 ? "one " : ""}${fullest.device.name}`;
    const need = `The smallest${usable.length < files.length ? " that runs there" : ""}, ${smallest.name}, needs ~${Words.memory(Model.held(fullest, 0), Model.held(fullest, 1))} ${place}, where ${Words.memory(fullest.capacity)} is `;
    return [refusal(`Nothing ${surely}fits`, `No file ${surely}fits ${Words.setup(setup)}. ${need}`, term("usable"), "."), alternatives(view, files, "answer")];
  }

  // Say what each other runtime offers on the same machine, for the same users.
  function otherRuntimes({ model, setup }) {
    return DATA.servers.filter(({ name }) => name !== setup.engine).map(({ name, title }) => {
      const { file } = decide(model, { ...setup, engine: name, cache: "f16", gpuLayers: null, cpuExperts: 0 });
      const use = () => {
        Page.change(Choices.forEngine(name));
        $("answer").focus({ preventScroll: true });
      };
      return file && make("p", { className: "other" }, `In ${title} with an f16 cache, the choice is `, make("strong", {}, file.name === "reference" ? "the original weights" : file.name), ". ", button(`Switch to ${title}`, use));
    });
  }

  function warnings({ model: { anatomy }, setup, server, ignored }) {
    const all = ignored.map((part) => `This catalog has nothing for the link's ${part}, so the default is shown.`);
    if (anatomy && !anatomy.vouched) all.push("quantmill cannot vouch for this architecture, so its memory and speed are guesses.");
    if (anatomy?.native_context && anatomy.native_context < setup?.context) all.push(`${Words.count(setup.context)} tokens is beyond the model's own limit of ${Words.count(anatomy.native_context)}, so the runtime may refuse it, or the answers may get worse.`);
    if (server.caveat) all.push(Words.sentence(server.caveat));
    return all.map(warning);
  }

  // Return the recommended file, if there is one.
  function show(view) {
    showSavings(view);
    const choice = view.setup && decide(view.model, view.setup);
    if (!choice) fill("answer", refusal("A choice needs correcting", "There is no answer until the marked fields are right. ", [...new Set(Object.values(view.errors))].join(" ")), warnings(view));
    else fill("answer", choice.problem ? refusal(choice.title, choice.problem) : choice.file ? found(view, choice) : nothing(view, choice.files), otherRuntimes(view), warnings(view));
    return choice?.file;
  }

  return { alternatives, decide, downloads, hubPage, launch, quality, saving, show, speedNote, speeds };
})();

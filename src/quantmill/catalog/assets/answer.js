// This section says which file to run and what it can be traded for, or what would have to change.
const Answer = (() => {
  const { button, command, estimate, link, note, opener, pairs, rate, term, verdict, warning } = Parts;
  const variantOf = (model, file) => model.variants.find(({ name }) => name === file.name);
  const hubPage = (repo, ...rest) => `https://huggingface.co/${[...repo.split("/"), ...rest].map(encodeURIComponent).join("/")}`;

  // Return the files that a runtime loads and the reader can get, best first.
  const ranked = (model, engine) => model.ranking.map((name) => variantOf(model, { name }).files[engine]).filter((file) => file?.path || file?.hub);

  // Return the `options` and the `chosen` one with its `file`, or else a `title` and the `problem` that leaves no files to choose from.
  function decide(model, setup) {
    const files = ranked(model, setup.engine), { title } = Model.serverOf(setup);
    if (!files.length) return { files, title: `No file for ${title}`, problem: `This model has no finished file that ${title} loads. The table below says why for each.` };
    const problems = files.map((file) => Model.problem(model.anatomy, setup, file.sizes));
    if (problems.every(Boolean)) return { files, title: `${title} cannot run this`, problem: problems[0] };
    const options = Choice.options(model.anatomy, files, setup), chosen = Choice.best(options);
    return { files, options, chosen, file: chosen?.file };
  }

  // A KLD on text that the file's calibration saw says nothing of how much the file has lost.
  const loss = ({ kld, seen }) => (seen ? "on text that its calibration saw" : Words.loss(kld));

  function quality(variant, text) {
    const found = variant.scores[text?.name];
    if (!found) return [];
    return [[[term("kld", "KLD"), ` on ${text.label}`], [Words.kld(found.kld), found.kld > 0 && make("small", {}, ` ${loss(found)}`)]], [term("top1", "Same top token"), Words.percent(found.top1)]];
  }

  const speeds = (fit) => (fit.full ? [[term("decode", "Decode, empty context"), rate(fit.empty, "decode")], [term("decode", "Decode, full context"), rate(fit.full, "decode")]] : []);

  function speedNote(fit) {
    const { setup } = fit, sources = [fit.empty.source, fit.full.source], machine = Model.describe(setup.devices);
    const host = fit.ramNeeded ? ` with RAM that gives ${setup.ramBandwidth} GB/s` : "";
    const how = sources.every((source) => source === "estimated") ? `Speeds with a ~ are estimates for ${machine}${host}. This file was not timed like this.` : `This file was timed on ${machine}, and a speed with a ~ is scaled from that.`;
    return note(how, " Memory is always an estimate.");
  }

  function downloads({ repo, files }) {
    const ggufs = files.filter((name) => name.endsWith(".gguf"));
    if (!ggufs.length) return link(hubPage(repo), repo);
    return ggufs.map((name, index) => [index > 0 && ", ", link(`${hubPage(repo, "resolve", "main", ...name.split("/"))}?download=true`, ggufs.length > 1 ? `part ${index + 1}` : name)]);
  }

  function deviceOrder({ devices, engine }) {
    const names = devices.map(({ name }) => name), code = (words) => make("code", {}, words);
    if (engine !== "llama.cpp" || new Set(names).size < 2) return null;
    return note(code("-ts"), ` takes the GPUs in the order ${names.join(", ")}. If `, code("llama-server --list-devices"), " shows another, add ", code("--device"), " with their ids in this order, as in ", code("CUDA1,CUDA0"), ".");
  }

  // Return how to start a file. A file that does not fit gets no command.
  function launch(file, fit) {
    const { setup } = fit;
    if (fit.verdict === "does not fit") return [];
    if (!fit.command) return [note("This file is not published, so there is no command for it.")];
    const used = fit.command.split(" ").filter((word) => Object.hasOwn(DATA.command_flags, word));
    const meanings = make("ul", {}, used.map((flag) => make("li", {}, make("code", {}, flag), ` ${DATA.command_flags[flag]}.`)));
    const flags = [deviceOrder(setup), make("details", {}, make("summary", {}, "What the flags mean"), meanings)];
    if (!file.hub || Model.serverOf(setup).layout !== "gguf") return [command(fit.command), flags];
    const { repo, tag, files } = file.hub;
    if (files.length > 1) return [command(fit.command), flags, note("Ollama cannot fetch a file that comes in parts.")];
    return [command(fit.command), flags, note("Or in Ollama, which chooses its own context and layers, so that the verdict does not cover it:"), command(`ollama run ${Model.quote(`hf.co/${repo}:${tag ?? files[0]}`)}`)];
  }

  // Return one line of a list of other files: what it is called, what it needs, and how good and fast it is.
  function offer({ model, text }, file, setup, lead, action) {
    const fit = Model.assess(model.anatomy, file, setup), variant = variantOf(model, file), score = variant.scores[text?.name];
    const facts = [score?.kld > 0 && `KLD ${Words.kld(score.kld)}, ${loss(score)} · `, rate(fit.full, "decode"), " with a full context"];
    return make("li", {}, make("div", {}, `${lead}: `, make("strong", {}, opener(variant)), " ", verdict(fit), make("small", {}, facts)), action);
  }

  function remedy(view, { kind, change, changes, file, setup }, focused) {
    const label = change.replace(/\d+(?= tokens)/, (tokens) => Words.count(Number(tokens))).replace("sequence", "user");
    const use = () => {
      Page.change(State.typedFor(changes));
      $(focused).focus({ preventScroll: true });
    };
    const action = kind === "offload" && changes.ramGib ? `Use ${changes.ramGib} GB` : "Use";
    return offer(view, file, setup, `With ${label}`, button(action, use, { ariaLabel: `${action}: ${label}` }));
  }

  // Return a list of the changes after which one of these files fits, each with a button that makes it.
  function alternatives(view, files, focused) {
    const found = Alternatives.find(view.model.anatomy, files, view.setup);
    if (!found.length) return [make("p", {}, "No single change is enough.")];
    return [make("p", {}, "Any one of these changes is enough:"), make("ul", { className: "alternatives" }, found.map((each) => remedy(view, each, focused)))];
  }

  function trades(view, { files, options, chosen }) {
    const { anatomy } = view.model, more = Alternatives.withRam(anatomy, files, view.setup);
    const items = Choice.trades(options, chosen).map(({ file, setup, needsRam }) => {
      const where = needsRam ? `with ${Offload.describe(anatomy, setup)}` : "all on the GPU";
      return offer(view, file, setup, `${files.indexOf(file) < files.indexOf(chosen.file) ? "Closer but slower" : "Faster but further off"}, ${where}`);
    });
    if (more) items.push(remedy(view, more, "answer"));
    const title = more ? "Give your RAM, and a closer file can run partly from there:" : "To trade quality against speed:";
    return items.length > 0 && make("div", { id: "trades" }, make("p", {}, title), make("ul", { className: "alternatives" }, items));
  }

  // Say why this file is the answer.
  function merit({ model, setup }, { options, chosen }) {
    const variant = variantOf(model, chosen.file), where = Words.setup(setup), scores = Object.values(variant.scores);
    const best = scores.some(({ seen }) => !seen) ? "the closest to the original" : scores.length ? "one" : "the largest";
    const offload = `It runs with ${Offload.describe(model.anatomy, chosen.setup)}.`;
    if (!chosen.isUsable) return `No file reaches ${setup.minTps} t/s on ${where}. Of the fastest, this is ${best}. ${offload}`;
    if (chosen.needsRam) return `Of the files that reach ${setup.minTps} t/s on ${where}, this is ${best}. ${offload}`;
    if (variant.method === "reference") return `The original weights fit ${where}.`;
    const alone = options.some(({ needsRam }) => needsRam) ? " with nothing in RAM" : "";
    return `Of the quantized files that fit ${where}${alone}, this is ${best}.`;
  }

  // Name the files that cannot be told from this one, and the next that is measurably better and not dominated.
  function neighbours({ model, setup }, { files, options, file }) {
    const variant = variantOf(model, file), tied = files.filter(({ name }) => variant.ties.includes(name)).map(({ name }) => name);
    const isWorthNaming = (other) => !tied.includes(other.name) && !variantOf(model, other).scores[model.texts[0]?.name]?.dominator;
    const above = files.slice(0, files.indexOf(file)).filter(isWorthNaming), better = above.findLast(({ name }) => name !== "reference") ?? above[0];
    const ties = tied.length > 0 && ` It shows no measurable difference from ${tied.join(", ")}.`;
    if (!better || options.some((option) => option.file === better)) return ties;
    const lack = Model.problem(model.anatomy, setup, better.sizes) ? "does not run on these GPUs" : Model.assess(model.anatomy, better, setup).verdict === "tight" ? "is tight" : "needs more memory";
    return [ties, " The next better one, ", opener(variantOf(model, better)), `, ${lack}.`];
  }

  function found(view, choice) {
    const { model, setup, text } = view, { file, chosen } = choice, variant = variantOf(model, file), fit = Model.assess(model.anatomy, file, setup);
    const score = variant.scores[model.texts[0]?.name], isHeavy = score && Words.isHeavy(score.kld);
    const kind = variant.method === "reference" ? [" It is the ", term("reference"), "."] : [" Its method is ", term(variant.method), "."];
    return [
      make("h3", { id: "pick" }, opener(variant), " ", verdict(fit, isHeavy || !chosen.isUsable)),
      make("p", { id: "reason" }, merit(view, choice), neighbours(view, choice), kind),
      isHeavy && warning("This file loses much of the model's quality. A smaller model may serve you better here."),
      variant.method === "tuned" && variant.comparisons.length > 0 && make("p", {}, Case.claims(variant)),
      make("dl", { className: "figures" }, pairs([["File", Words.size(file.sizes.file_bytes)], ...quality(variant, text), [term("memory", "Memory"), estimate(`~${Words.memory(...fit.total)}`)], ...speeds(fit)])),
      speedNote(fit),
      setup.engine === "vllm" && make("p", { id: "in-vllm" }, variant.in_vllm ?? "It has not been run in vLLM."),
      file.hub && make("p", { className: "download" }, "Download ", downloads(file.hub)),
      launch(file, fit),
      variant.flags.filter(({ code }) => ["mismatch", "folded", "seen"].includes(code) || code.startsWith("chat-")).map(({ message }) => warning(`${variant.name}: ${message}.`)),
      trades(view, choice),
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

  function warnings({ model: { anatomy }, setup, askedContext, server, ignored }) {
    const all = ignored.map((part) => `This catalog has nothing for the link's ${part}, so the default is shown.`);
    if (anatomy && !anatomy.vouched) all.push("quantmill cannot vouch for this architecture, so its memory and speed are guesses.");
    if (setup && setup.context < askedContext) all.push(`${Words.count(askedContext)} tokens is beyond the model's own limit of ${Words.count(setup.context)}, so every answer here is for that limit.`);
    if (server.caveat) all.push(Words.sentence(server.caveat));
    return all.map(warning);
  }

  // Return the recommended file, if there is one.
  function show(view) {
    const choice = view.setup && decide(view.model, view.setup);
    if (!choice) fill("answer", refusal("A choice needs correcting", "There is no answer until the marked fields are right. ", [...new Set(Object.values(view.errors))].join(" ")), warnings(view));
    else fill("answer", choice.problem ? refusal(choice.title, choice.problem) : choice.file ? found(view, choice) : nothing(view, choice.files), otherRuntimes(view), warnings(view));
    return choice?.file;
  }

  return { alternatives, decide, downloads, hubPage, launch, loss, quality, show, speedNote, speeds };
})();

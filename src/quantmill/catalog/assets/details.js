// This section shows one variant: its memory on each device, how to start it, and where it came from.
const Details = (() => {
  const { estimate, note, pairs, rate, table, term, verdict } = Parts;

  function bars(shares, depth) {
    const scale = Math.max(...shares.map((share) => Math.max(share.capacity ?? 0, Model.held(share, 1)))), percent = (bytes) => `${(100 * bytes) / scale}%`;
    return shares.map((share) => {
      const [low, high] = share.working, parts = Object.entries({ weights: share.weights, cache: share.cache, working: low, uncertain: high - low });
      const limit = share.capacity && make("b", { style: `left:${percent(share.capacity)}` });
      const bar = make("div", { className: "bar", ariaHidden: "true" }, parts.map(([className, bytes]) => make("i", { className, style: `width:${percent(bytes)}` })), limit);
      const usable = share.capacity && [` of ${Words.memory(share.capacity)} `, term("usable")];
      const title = make("p", {}, make("strong", {}, share.onHost ? "RAM" : share.device.name), ` ~${Words.memory(Model.held(share, 0), Model.held(share, 1))}`, usable);
      const [start, stop] = share.span, hasHead = start <= depth && stop > depth; // The head comes after the last layer.
      return make("div", {}, title, bar, make("small", {}, `${Words.some(stop - start - hasHead, "layer")}${hasHead ? " and the head" : ""} · weights ${Words.memory(share.weights)} · cache ${Words.memory(share.cache)} · working memory ${Words.memory(low, high)}`));
    });
  }

  function longest(anatomy, file, setup) {
    const tokens = Model.longestContext(anatomy, file.sizes, setup), limit = anatomy.native_context;
    if (limit && tokens >= limit) return [Words.count(limit), make("small", {}, " the model's own limit")];
    if (!limit && tokens === setup.context) return `at least ${Words.count(tokens)}`;
    return tokens ? [Words.count(tokens), make("small", {}, Model.offloads(setup) ? " with this much in RAM" : " limited by memory")] : "none";
  }

  // Say how transformers loads a folder, which is the only way to run some.
  function loading({ kind, quantization, path, hub }) {
    if (!["safetensors", "SINQ"].includes(kind) || !(path || hub)) return null;
    const place = JSON.stringify(hub?.repo ?? path), fetched = hub ? ["from huggingface_hub import snapshot_download"] : [];
    const lines = kind === "SINQ" || quantization.needs_loader
      ? [...fetched, "from quantmill.loader import load", `model = load(${hub ? `snapshot_download(${place})` : place})`]
      : ["from transformers import AutoModelForCausalLM", `model = AutoModelForCausalLM.from_pretrained(${place})`];
    return [note("In Python:"), Parts.command(lines.join("\n"))];
  }

  function running(view, variant) {
    const { model, setup, server } = view, { file, fit, why } = Tables.assess(view, variant);
    if (!fit) return [make("p", { className: "warning" }, `There are no figures for ${server.title}: ${why.replace(/^runs/, "it runs").replace(/\.$/, "")}.`), loading(variant)];
    const deep = fit.full ? [[term("prefill", "Prefill, full context"), rate(fit.full, "prefill")], [term("ceiling", "Decode ceiling"), rate(fit.full, "ceiling")]] : [];
    const figures = [[term("cache", "Cache"), estimate(`~${Words.memory(fit.kv + fit.recurrent)}`)], [term("longest", "Longest context"), longest(model.anatomy, file, fit.setup)], ...Answer.speeds(fit), ...deep];
    const key = Object.entries({ weights: "weights", cache: "cache", working: "working memory", uncertain: "more that some builds take" });
    return [
      make("p", {}, verdict(fit), ` on ${Words.setup(setup)}${fit.setup === setup ? "" : `, with ${fit.offload}`}.`),
      make("dl", { className: "figures" }, pairs(figures)),
      fit.full && Answer.speedNote(fit),
      bars(fit.shares, model.anatomy.layers.length - 1),
      make("p", { className: "note key" }, key.map(([className, label]) => make("span", {}, make("i", { className }), label))),
      Answer.launch(file, fit),
      !Model.fits(model.anatomy, file.sizes, fit.setup) && Answer.alternatives(view, [file], "details"),
    ];
  }

  function provenance({ model, server, text }, variant) {
    const code = (words) => words && make("code", {}, words), file = variant.files[server.name], hub = file?.hub ?? variant.hub;
    const tokens = (built) => built.tokens ?? built.samples * built.length;
    const corpus = (name) => (Object.hasOwn(model.corpora, name) ? `${name}: ${Words.count(tokens(model.corpora[name]))} tokens of ${model.sources[name]}` : name);
    const isSource = variant.method === "reference" && server.loads_source && file;
    return pairs([
      ["Failed in", variant.error], ["Download", hub && Answer.downloads(hub)], ["Method", [term(variant.method), variant.kind && variant.method !== "tuned" && `. ${DATA.terms[variant.method] ?? ""}`]],
      ["Format", variant.bytes && DATA.terms[variant.kind ?? "GGUF"]],
      ["Size", variant.bytes && [`${Words.size(variant.bytes)}, ${variant.bpw?.toFixed(2)} `, term("bpw", "bits per weight")]], ...Answer.quality(variant, text),
      ...variant.comparisons.map(({ sentence }) => ["Compared", sentence]), ...variant.flags.map(({ code: flag, message }) => [`Flag: ${flag}`, Words.sentence(message)]),
      ["Source", model.source], ["Revision", code(model.commit) ?? "a local folder, pinned by its hashes in the lock file"],
      ["Merged adapter", model.adapter && [model.adapter.source, model.adapter.commit].filter(Boolean).join(" at ")],
      ...[["Importance matrix", variant.imatrix], ["List of types", variant.type_list]].map(([title, given]) => [title, given && `${given.name}, SHA-256 ${given.sha256}`]),
      ["Calibrated on", variant.calibration && corpus(variant.calibration)],
      ...(isSource ? [["File", `${server.title} loads the source's own safetensors.${variant.format === "gguf" ? " The measurements are of its GGUF." : ""}`]] : [["File", code(variant.path)], [hub?.files.length > 1 && variant.format === "gguf" ? "SHA-256, before it was split" : "SHA-256", code(variant.sha256)]]),
      ["Projectors, for images", variant.projectors.map(({ type, bytes }) => `${type} (${Words.size(bytes)})`).join(", ")],
      ["Engine", variant.engine && Words.engine(variant.engine)], ["Tensors", Object.entries(variant.tensor_types).map(([kind, count]) => `${count} ${kind}`).join(", ")],
    ]);
  }

  function tails({ model }, { divergence, scores }) {
    const figure = (kld) => kld !== null && Words.kld(kld);
    const rows = Object.entries(divergence).filter(([, found]) => found.kld > 0).map(([name, found]) => [
      Case.textTerm(model, name), [Words.kld(found.kld), scores[name].interval && make("small", {}, Words.interval(scores[name].interval))],
      ...[found.kld_median, found.kld_p99, found.kld_p999].map(figure), Words.percent(found.top1), make("code", { title: found.corpus_sha256 }, found.corpus_sha256.slice(0, 12)),
    ]);
    const titles = ["Text", term("kld", "Mean KLD"), ...["Median", "p99", "p99.9"].map((title) => term("tail", title)), term("top1", "Same top token"), "The text's SHA-256"];
    return rows.length > 0 && [make("h3", {}, "On each text"), table("This file on each text", titles, rows)];
  }

  function timings(variant) {
    const runs = [...variant.speed, ...variant.source_speed.map((run) => ({ ...run, note: "the source, for comparison" }))].sort((a, b) => a.depth - b.depth);
    const rows = runs.map((run) => {
      const peaks = [[run.peak_ram_bytes, "RAM"], [run.peak_gpu_bytes, "GPU"]].filter(([bytes]) => bytes).map(([bytes, where]) => `${Words.memory(bytes)} ${where}`);
      const rates = ["decode", "prefill"].map((test) => [Tables.measured(run, test), run.fastest.includes(test) && make("small", {}, "fastest")]);
      return [Words.machine(run), Words.count(run.depth), ...rates, peaks.join(", "), make("small", { className: "reason" }, [Words.settings(run.settings), ...Tables.remarks(run)].join("; "))];
    });
    return rows.length > 0 && [make("h3", {}, "Every timing of this file"), table("Timings", ["Measured on", "Tokens in the context", "Decode, t/s", "Prefill, t/s", "Peak memory", "Settings"], rows)];
  }

  function show(view, variant) {
    const answer = (sample) => make("samp", {}, sample.answer, !sample.stopped && make("small", {}, " (it did not stop)")), samples = variant.chat?.samples ?? [];
    fill("details-name", variant.name);
    fill("running", running(view, variant));
    fill("provenance", provenance(view, variant));
    fill("tails", tails(view, variant));
    fill("samples", samples.length > 0 && [make("h3", {}, "Sample answers"), make("dl", {}, pairs(samples.map((sample) => [`Asked: ${sample.prompt}`, answer(sample)])))]);
    fill("timings", timings(variant));
  }

  return { show };
})();

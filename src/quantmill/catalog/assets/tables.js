// These are the tables of a model's variants, of its measured speeds, and of the best file of each model.
const Tables = (() => {
  const { button, explained, link, note, opener, pairs, rate, table, term, verdict } = Parts;
  const VERDICTS = ["headroom", "fits", "tight", "does not fit"];
  const reason = (text) => make("small", { className: "reason" }, text);

  // Return a variant's `file` for the chosen runtime and its `fit`, or else `why` it has none.
  function assess({ model, server, setup }, variant) {
    const file = variant.files[server.name];
    if (!file || !setup) return { file, why: file ? "a choice needs correcting" : variant.why_not[server.name] };
    const why = Model.problem(model.anatomy, setup, file.sizes);
    return why ? { file, why } : { file, fit: Model.assess(model.anatomy, file, setup) };
  }

  const UNFINISHED = "It is not fully made and measured yet.";

  function notes(variant, dominator) {
    const flags = variant.flags.filter(({ code }) => code !== "rejected").map(({ code, message }) => explained(code, Words.sentence(message)));
    return [flags.length > 0 && make("small", {}, flags.map((flag, index) => [index > 0 && ", ", flag])), dominator && make("small", {}, term("dominated"), ` by ${dominator}`)];
  }

  // These stand under a file's name, so that they stay in view on a phone.
  function marks(model, variant, isPick) {
    const rejection = variant.flags.find(({ code }) => code === "rejected"), star = (words) => make("small", { className: "star" }, words);
    return [
      variant.kind && make("small", {}, term(variant.kind)),
      variant.method === "existing" && make("small", {}, term("existing", "made by others")),
      variant.status !== "ok" && make("small", {}, explained(variant.status, variant.error ?? UNFINISHED, `verdict ${variant.status}`)),
      rejection && make("small", {}, explained("rejected", Words.sentence(rejection.message), "verdict failed")),
      isPick && star("recommended"),
      variant.name === model.smallest_passing && star(["smallest to pass the ", term("gates")]),
    ];
  }

  function ratioCell(ratio) {
    const [, figure, interval] = ratio.text.match(/(\S+) \((.*)\)/);
    return make("span", { className: ratio.verdict }, figure, make("small", {}, interval), ratio.verdict !== "better" && make("small", { className: "words" }, Case.verdictWords(ratio)));
  }

  // Return the value to sort by and the content of each cell, by the key of its column.
  function cells(view, variant, pick) {
    const { file, fit, why } = assess(view, variant), found = variant.scores[view.text?.name], saved = variant.bytes_saved;
    const { hub } = variant, inRepo = hub?.files[0].endsWith(".gguf") ? ["blob", "main", ...hub.files[0].split("/")] : [];
    const inRam = fit?.offload && fit.verdict !== "does not fit" && make("small", {}, explained("partly in RAM", `It runs with ${fit.offload}.`));
    return {
      name: [variant.name, [opener(variant), marks(view.model, variant, pick && file === pick)]],
      size: [variant.bytes, variant.bytes && (hub ? link(Answer.hubPage(hub.repo, ...inRepo), Words.size(variant.bytes)) : Words.size(variant.bytes))],
      bpw: [variant.bpw, variant.bpw?.toFixed(2)],
      kld: [found?.kld, found && [Words.kld(found.kld), found.interval && make("small", {}, Words.interval(found.interval)), found.seen && make("small", {}, "seen in calibration")]],
      top1: [found?.top1, found && Words.percent(found.top1)],
      ratio: [found?.ratio?.value, found?.ratio && ratioCell(found.ratio)],
      saved: [saved, saved !== null && Words.size(saved)],
      fit: [fit && VERDICTS.indexOf(fit.verdict), fit ? [verdict(fit), inRam] : reason(why)],
      decode: [fit?.full?.decode, fit?.full && [rate(fit.full, "decode"), make("small", {}, "empty: ", rate(fit.empty, "decode"))]],
      notes: [variant.status, notes(variant, found?.dominator)],
      absence: !variant.bytes && variant.status !== "ok" && (variant.error ? `It failed in ${variant.error}` : UNFINISHED),
    };
  }

  function showVariants(view, pick) {
    const headers = [...$("variants").tHead.rows[0].cells], rows = view.model.variants.map((variant) => cells(view, variant, pick));
    const sort = view.values.sort ?? "", key = sort.replace(/^-/, ""), sign = sort === key ? 1 : -1, lacks = (value) => (value ?? null) === null;
    const order = (a, b) => (lacks(a) || lacks(b) ? lacks(a) - lacks(b) : sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b));
    for (const header of headers) {
      const own = header.dataset.key;
      header.ariaSort = own === key ? (sign > 0 ? "ascending" : "descending") : null;
      header.hidden = ["kld", "top1", "ratio", "saved"].includes(own) && rows.every((row) => lacks(row[own][0]));
      header.firstElementChild.onclick = () => Page.change({ sort: sort === own ? `-${own}` : own });
      if (own === key) rows.sort((a, b) => order(a[key][0], b[key][0]));
    }
    const keys = headers.filter((header) => !header.hidden).map((header) => header.dataset.key);
    const cell = (own, content) => (own === "name" ? make("th", { scope: "row" }, content) : make("td", { className: own }, content));
    const absent = (row) => [cell("name", row.name[1]), make("td", { className: "fit absent", colSpan: keys.length - 1 }, reason(`There is no file. ${row.absence}`))];
    $("variants").tBodies[0].replaceChildren(...rows.map((row) => make("tr", {}, row.absence ? absent(row) : keys.map((own) => cell(own, row[own][1])))));
    fill("table-setup", view.setup && `Fit and speeds are estimates for ${Words.setup(view.setup)}, unless a speed says that it is measured.`, view.text && [" KLD is measured on ", Case.textTerm(view.model, view.text.name), "."]);
  }

  function showTexts({ model }) {
    const texts = model.texts.filter(({ name }) => name !== DATA.overall), scored = model.variants.filter(({ scores }) => texts.some(({ name }) => scores[name]?.kld > 0));
    const cell = (found) => found && [Words.kld(found.kld), found.ratio && make("small", { className: found.ratio.verdict }, explained(`×${found.ratio.value.toFixed(2)}`, `The ratio to the baseline is ${found.ratio.text}: ${Case.verdictWords(found.ratio)}.`), found.ratio.verdict === "same" ? " tie" : found.ratio.verdict === "worse" && " worse")];
    const rows = scored.map((variant) => [[opener(variant), marks(model, variant, false)], ...texts.map(({ name }) => cell(variant.scores[name]))]);
    const figures = [note("Each cell has the KLD, and under it the ratio to the ", term("baseline"), ". A tie is no measurable difference."), table("KLD on each text", ["Variant", ...texts.map(({ name }) => name)], rows)];
    $("texts").hidden = !texts.length;
    fill("text-table", texts.length > 1 && figures, make("dl", { className: "facts" }, pairs(texts.map(({ name, about }) => [name, about]))));
  }

  const remarks = (run) => [run.note, run.hardware.offload && "a part of the model was on the CPU", run.engine.missing_cpu_features.length && `this build lacks the CPU's ${run.engine.missing_cpu_features.join(", ")} instructions, so it is slower than it could be`].filter(Boolean);
  const measured = (run, test) => run && [run[`${test}_tps`].toFixed(1), make("small", {}, `± ${run[`${test}_stdev_tps`].toFixed(1)}`)];

  // Each machine gets a table of its own. Of several settings, it shows those that decode fastest.
  function showMeasured({ model }) {
    const runs = model.variants.flatMap((variant) => variant.speed.map((run) => ({ ...run, name: variant.name })));
    $("measured").hidden = !runs.length;
    fill("measured-tables", [...new Set(runs.map(Words.machine))].map((machine) => {
      const own = runs.filter((run) => Words.machine(run) === machine).sort((a, b) => b.decode_tps - a.decode_tps);
      const columns = [...new Set(own.map((run) => run.depth))].sort((a, b) => a - b).flatMap((depth) => [["decode", depth], ["prefill", depth]]);
      const titles = columns.map(([test, depth]) => [term(test, test === "decode" ? "Decode" : "Prefill"), ", t/s", make("small", {}, depth ? `after ${Words.count(depth)} tokens` : "empty context")]);
      const names = model.variants.map(({ name }) => name).filter((name) => own.some((run) => run.name === name));
      const rows = names.map((name) => [name, ...columns.map(([test, depth]) => measured(own.find((run) => run.name === name && run.depth === depth), test))]);
      return [make("h3", {}, `On ${machine}`), table(`Measured on ${machine}`, ["Variant", ...titles], rows), [...new Set(own.flatMap(remarks))].map((remark) => note(Words.sentence(remark)))];
    }));
  }

  function showModels({ setup, askedContext, model: chosen }) {
    $("models").hidden = DATA.models.length < 2 || !setup;
    if ($("models").hidden) return fill("model-table");
    const plain = { ...setup, context: askedContext, gpuLayers: null, cpuExperts: 0 };
    const rows = DATA.models.map((model) => {
      const own = { ...plain, context: Math.min(askedContext, model.anatomy?.native_context || askedContext) };
      const { file, title, chosen: option } = Answer.decide(model, own), fit = file && Model.assess(model.anatomy, file, own);
      const score = model.variants.find((variant) => variant.name === file?.name)?.scores[model.texts[0]?.name];
      const quality = score && [Words.kld(score.kld), score.kld > 0 && make("small", {}, Answer.loss(score))];
      const remarks = [fit?.offload && "partly in RAM", own.context < askedContext && `${Words.count(own.context)} tokens, its limit`].map((words) => words && make("small", {}, words));
      const choose = () => {
        Page.change(Choices.forModel(model.name));
        $("model").focus();
      };
      const name = [button(model.name, choose, { className: "name" }), model === chosen && make("small", { className: "star" }, "shown above")];
      return [name, file?.name ?? reason(title ?? "nothing surely fits"), quality, file && Words.size(file.sizes.file_bytes), fit && [verdict(fit, !option.isUsable || (score && Words.isHeavy(score.kld))), remarks], fit && rate(fit.full, "decode")];
    });
    fill("model-table", note(`This is the best file of each for ${Words.setup(plain)}. A KLD is that from the model's own original, so it does not rank the models.`), table("All models", ["Model", "File", term("kld", "KLD"), "Size", term("fit", "Fit"), term("decode", "Decode, full context")], rows));
  }

  function show(view, pick) {
    showVariants(view, pick);
    showTexts(view);
    showMeasured(view);
    showModels(view);
    document.querySelectorAll(".accuracy").forEach((section) => (section.hidden = DATA.models[section.dataset.model] !== view.model));
  }

  return { assess, measured, remarks, show };
})();

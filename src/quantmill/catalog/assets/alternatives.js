// This repeats quantmill/fit/offload.py: how little of a file has to stay in RAM for the GPUs to hold the rest.
const Offload = (() => {
  function least(model, sizes, setup) {
    const fits = (changed) => Model.fits(model, sizes, { ...changed, ramGib: null }), depth = model.layers.length - 1;
    if (fits(setup)) return setup;
    const allExperts = { ...setup, cpuExperts: model.experts ? depth : 0 };
    if (model.experts && fits(allExperts)) return { ...setup, cpuExperts: depth - Model.most(depth - 1, (count) => fits({ ...setup, cpuExperts: depth - count })) };
    const gpuLayers = Model.most(depth, (count) => fits({ ...allExperts, gpuLayers: count }));
    return gpuLayers ? { ...allExperts, gpuLayers } : setup;
  }

  const settle = (model, sizes, setup) => (setup.ramGib && Model.canOffload(setup) && !Model.offloads(setup) ? least(model, sizes, setup) : setup);
  const runs = (model, sizes, setup) => Model.fits(model, sizes, settle(model, sizes, setup));
  const decode = (model, sizes, setup) => Model.estimate(model, sizes, setup, Model.place(model, sizes, setup), setup.context).decode;

  function describe(model, { cpuExperts, gpuLayers }) {
    const depth = model.layers.length - 1, parts = [];
    if (cpuExperts) parts.push(`the experts of ${Words.some(cpuExperts, "layer")} on the CPU`);
    if (gpuLayers !== null) parts.push(`${Math.min(Math.max(gpuLayers - 1, 0), depth)} of ${depth} layers on the GPU`);
    return parts.join(", ");
  }

  return { decode, describe, runs, settle };
})();

// This repeats quantmill/fit/choice.py: the file to run, and those that trade its quality for speed or the reverse.
const Choice = (() => {
  const { NEARLY_AS_FAST } = DATA.constants, alone = (found) => found.find(({ needsRam }) => !needsRam);

  function options(model, ranked, asked) {
    return ranked.flatMap((file) => {
      const setup = Offload.settle(model, file.sizes, asked), needsRam = setup !== asked;
      if (!Model.fits(model, file.sizes, setup)) return [];
      const decode = Offload.decode(model, file.sizes, setup);
      return [{ file, setup, needsRam, decode, isUsable: !needsRam || decode >= asked.minTps }];
    });
  }

  function best(found) {
    if (alone(found)?.file.near_lossless) return alone(found);
    const fastest = Math.max(...found.map(({ decode }) => decode));
    return found.find(({ isUsable }) => isUsable) ?? found.find(({ decode }) => decode >= NEARLY_AS_FAST * fastest);
  }

  function trades(found, chosen) {
    const place = found.indexOf(chosen), worse = chosen.needsRam ? found.slice(place + 1) : [];
    const [better] = found.slice(0, place).filter(({ needsRam }) => needsRam).sort((a, b) => b.decode - a.decode);
    const wanted = [better, worse.find(({ decode }) => NEARLY_AS_FAST * decode > chosen.decode), alone(worse)];
    return found.filter((option) => wanted.includes(option));
  }

  return { best, options, trades };
})();

// This repeats quantmill/fit/alternatives.py: the changes that would make a model fit, and the best file after each.
const Alternatives = (() => {
  const MOST_RAM = DATA.usual_ram.at(-1), FREE = { gpuLayers: null, cpuExperts: 0 };
  const best = (model, ranked, setup) => Choice.best(Choice.options(model, ranked, setup));

  function usualRam(model, file, setup) {
    const settled = Offload.settle(model, file.sizes, { ...setup, ramGib: MOST_RAM });
    return DATA.usual_ram.find((ramGib) => Model.fits(model, file.sizes, { ...settled, ramGib })) ?? 0;
  }

  // Return a remedy. Its `changes` are what a reader would choose, and never an offload, which follows from them.
  function after(model, ranked, setup, kind, words, changes) {
    const chosen = best(model, ranked, { ...setup, ...changes });
    if (!chosen) return null;
    const change = [chosen.needsRam && Offload.describe(model, chosen.setup), words].filter(Boolean).join(" and ") || "nothing on the CPU";
    return { kind, change, changes, file: chosen.file, setup: setup.ramGib ? chosen.setup : { ...chosen.setup, ramGib: null } };
  }

  function withRam(model, ranked, setup) {
    if (setup.ramGib || Model.offloads(setup) || !Model.canOffload(setup)) return null;
    const chosen = best(model, ranked, { ...setup, ramGib: MOST_RAM });
    return chosen?.needsRam && chosen.isUsable ? after(model, ranked, setup, "offload", "", { ramGib: usualRam(model, chosen.file, setup) }) : null;
  }

  function* offloads(model, ranked, setup) {
    const smallest = ranked.reduce((a, b) => (b.sizes.file_bytes < a.sizes.file_bytes ? b : a)), free = { ...setup, ...FREE };
    if (!setup.ramGib) {
      const ramGib = usualRam(model, withRam(model, ranked, free)?.file ?? smallest, free);
      if (ramGib) yield ["offload", "", { ...FREE, ramGib }];
      return;
    }
    if (Model.offloads(setup)) yield ["offload", "", FREE];
    for (const changes of [{}, FREE]) {
      const ramGib = usualRam(model, smallest, { ...setup, ...changes });
      if (ramGib > setup.ramGib) yield ["ram", `${ramGib} GB of RAM`, { ...changes, ramGib }];
    }
  }

  function* changesToTry(model, ranked, setup) {
    const bySize = ranked.toSorted((a, b) => b.sizes.file_bytes - a.sizes.file_bytes), step = DATA.constants.CONTEXT_STEP;
    const smallest = [...new Map(bySize.map((file) => [file.sizes.group_size, file])).values()];
    const runs = (changes) => smallest.some((file) => Offload.runs(model, file.sizes, { ...setup, ...changes }));
    for (const cache of Model.serverOf(setup).small_caches) yield ["cache", `a ${cache} cache`, { cache }];
    const context = step * Model.most(Math.floor((setup.context - 1) / step), (count) => runs({ context: count * step }));
    if (context) yield ["context", `a context of ${context} tokens`, { context }];
    const sequences = Model.most(setup.sequences - 1, (count) => runs({ sequences: count }));
    if (sequences) yield ["sequences", `${Words.some(sequences, "sequence")} at once`, { sequences }];
    if (Model.canOffload(setup)) yield* offloads(model, ranked, setup);
    const own = setup.devices[0];
    const alike = DATA.devices
      .filter((device) => device.backend === own.backend && device.unified === own.unified)
      .sort((a, b) => a.memory_gib - b.memory_gib || b.bandwidth_gbs - a.bandwidth_gbs);
    const counts = Array.from({ length: DATA.constants.MOST_CARDS - 1 }, (_, index) => index + 2);
    const many = (own.unified ? [] : [own, alike.at(-1)]).flatMap((device) => counts.map((count) => Array(count).fill(device)));
    const enough = [...alike.map((device) => [device]), ...many].find((devices) => runs({ devices }));
    if (enough) yield ["devices", Model.describe(enough), { devices: enough }];
  }

  function find(model, ranked, setup) {
    const found = new Map();
    for (const [kind, words, changes] of changesToTry(model, ranked, setup)) {
      const remedy = !found.has(kind) && after(model, ranked, setup, kind, words, changes);
      if (remedy) found.set(kind, remedy);
    }
    return [...found.values()];
  }

  return { find, withRam };
})();

// This repeats quantmill/fit/alternatives.py: the changes that would make a model fit, and the best file after each.
const Alternatives = (() => {
  const best = (model, ranked, setup) => ranked.find((file) => Model.fits(model, file.sizes, setup));

  function leastOffload(model, file, setup) {
    const fits = (changes) => Model.fits(model, file.sizes, { ...setup, ...changes, ramGib: null }), depth = model.layers.length - 1;
    if (fits({})) return ["", {}];
    const spare = Model.most(depth, (count) => fits({ cpuExperts: depth + 1 - count }));
    if (spare) return [`the experts of ${depth + 1 - spare} layers on the CPU`, { cpuExperts: depth + 1 - spare }];
    const gpuLayers = Model.most(depth, (count) => fits({ gpuLayers: count }));
    return gpuLayers ? [`${gpuLayers} of ${depth + 1} layers on the GPU`, { gpuLayers }] : null;
  }

  function offloads(model, ranked, setup) {
    const smallest = ranked.reduce((a, b) => (b.sizes.file_bytes < a.sizes.file_bytes ? b : a));
    const works = (file, found) => Model.fits(model, file.sizes, { ...setup, ...found[1] });
    for (const file of setup.ramGib && model.experts ? ranked : []) {
      const found = leastOffload(model, file, setup);
      if (found && !found[1].gpuLayers && works(file, found)) return [["offload", ...found]];
    }
    const found = leastOffload(model, smallest, setup);
    if (!found) return [];
    if (works(smallest, found)) return [["offload", ...found]];
    return DATA.usual_ram.map((ramGib) => ["ram", [found[0], `${ramGib} GB of RAM`].filter(Boolean).join(" and "), { ...found[1], ramGib }]);
  }

  function* changesToTry(model, ranked, setup) {
    for (const cache of Model.serverOf(setup).small_caches) yield ["cache", `a ${cache} cache`, { cache }];
    const context = Math.max(...ranked.map((file) => Model.longestContext(model, file.sizes, setup)));
    if (context) yield ["context", `a context of ${context} tokens`, { context }];
    const sequences = Model.most(setup.sequences - 1, (count) => best(model, ranked, { ...setup, sequences: count }));
    if (sequences) yield ["sequences", `${Words.some(sequences, "sequence")} at once`, { sequences }];
    yield* offloads(model, ranked, setup);
    const own = setup.devices[0];
    const alike = DATA.devices
      .filter((device) => device.backend === own.backend && device.unified === own.unified)
      .sort((a, b) => a.memory_gib - b.memory_gib || b.bandwidth_gbs - a.bandwidth_gbs);
    const counts = Array.from({ length: DATA.constants.MOST_CARDS - 1 }, (_, index) => index + 2);
    const many = (own.unified ? [] : [own, alike.at(-1)]).flatMap((device) => counts.map((count) => Array(count).fill(device)));
    for (const devices of [...alike.map((device) => [device]), ...many]) yield ["devices", Model.describe(devices), { devices }];
  }

  function find(model, ranked, setup) {
    const found = new Map();
    for (const [kind, change, changes] of changesToTry(model, ranked, setup)) {
      const file = !found.has(kind) && best(model, ranked, { ...setup, ...changes });
      if (file) found.set(kind, { kind, change, changes, file });
    }
    return [...found.values()];
  }

  return { best, find };
})();

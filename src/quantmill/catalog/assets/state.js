// This holds what the reader has chosen. It lives in the address, so a link shares it.
const State = (() => {
  const LIMITS = { context: [1, 2 ** 26], sequences: [1, 4096], cpu_experts: [0, 4096], gpu_layers: [0, 4096] };
  const own = (device) => device.model.replace(/ *\d+(\.\d+)? ?Gi?B\b/i, "");

  function withMemory(device, gib) {
    const name = `${own(device)} ${gib}GB`;
    return DATA.devices.find((other) => other.name === name) ?? { ...device, name, memory_gib: gib, memory_bytes: Math.floor(gib * 2 ** 30) };
  }

  function device(name) {
    const [, model, gib] = name.match(/^(.*) (\d+(?:\.\d+)?)GB$/) ?? [];
    const alike = DATA.devices.filter((other) => own(other) === model).sort((a, b) => Math.abs(a.memory_gib - gib) - Math.abs(b.memory_gib - gib));
    return DATA.devices.find((other) => other.name === name) ?? (alike[0] && withMemory(alike[0], Number(gib)));
  }

  // Return the choices, and which parts of the link were of no use.
  function read(hash) {
    const link = new URLSearchParams(hash.slice(1)), ignored = [];
    const chosen = (key, find, fallback) => {
      const found = link.has(key) ? find(link.get(key)) : fallback;
      if (found === undefined && link.has(key)) ignored.push(`${key}=${link.get(key)}`);
      return found === undefined ? fallback : found;
    };
    const number = (key, fallback) => chosen(key, (text) => (/^\d+$/.test(text) && text >= LIMITS[key][0] && text <= LIMITS[key][1] ? Number(text) : undefined), fallback);
    const model = chosen("model", (name) => DATA.models.find((other) => other.name === name), DATA.models[0]);
    const engine = chosen("engine", (name) => Object.keys(DATA.caches).find((other) => other === name), "llama.cpp");
    const named = link.getAll("gpu").slice(0, 16).map(device);
    const setup = {
      devices: chosen("gpu", () => (named.every(Boolean) ? named : undefined), DATA.machines[0].map(device)),
      context: number("context", DATA.contexts[0]),
      sequences: number("sequences", 1),
      engine,
      cache: chosen("cache", (kind) => (new Map(DATA.caches[engine]).has(kind) ? kind : undefined), "f16"),
      cpuExperts: number("cpu_experts", 0),
      gpuLayers: number("gpu_layers", null),
    };
    return { model, setup, variant: chosen("variant", (name) => model.variants.find((other) => other.name === name), null), ignored };
  }

  function write({ model, setup, variant }) {
    const pairs = [["model", model.name], ...setup.devices.map(({ name }) => ["gpu", name]), ["context", setup.context]];
    pairs.push(["sequences", setup.sequences], ["cache", setup.cache], ["engine", setup.engine]);
    pairs.push(["cpu_experts", setup.cpuExperts || null], ["gpu_layers", setup.gpuLayers], ["variant", variant?.name ?? null]);
    return `#${new URLSearchParams(pairs.filter(([, value]) => value !== null))}`;
  }

  return { device, read, withMemory, write };
})();

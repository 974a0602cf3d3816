// The reader's choices live in the address as they were typed, so a link shares them and Back undoes them.
const State = (() => {
  const KEYS = ["model", "engine", "ram", "ram_bandwidth", "context", "sequences", "cache", "gpu_layers", "cpu_experts", "min_speed", "variant", "compared", "text", "test", "sort"];
  const ROW_KEYS = ["memory", "count", "name", "kind", "bandwidth", "tflops"];
  const CUSTOM = "custom", MOST_DEVICES = 16;
  const KINDS = { CUDA: "NVIDIA GPU", ROCm: "AMD GPU", Metal: "Mac", CPU: "CPU" };
  const family = (name) => name.replace(/ *\b\d+(\.\d+)? ?Gi?B\b/i, "").trim() || name;
  const versions = (name) => DATA.devices.filter((device) => family(device.model) === name);
  const nearest = (devices, key, value) => devices.reduce((a, b) => (Math.abs(b[key] - value) < Math.abs(a[key] - value) ? b : a));

  // Each reader has a pattern, the factors of its units, the range that it allows, and what it says to anything else.
  const READERS = {
    tokens: [/^(\d{1,3}(?:[,_]\d{3})+|\d+)\s*([km]?)$/, { k: 1024, m: 2 ** 20 }, 1, 2 ** 26, "Write a number of tokens from 1 to 64M, such as 8192 or 32k."],
    memory: [/^(\d+(?:\.\d+)?)\s*(?:([gt])(?:i?b)?)?$/, { t: 1024 }, 0.001, 1e5, "Write a size up to 100000 GB, such as 24 or 1.5TB."],
    ram: [/^(\d+(?:\.\d+)?)\s*(?:([gt])(?:i?b)?)?$/, { t: 1024 }, 1, 1e5, "Write a size from 1 to 100000 GB, such as 64 or 1.5TB."],
    bandwidth: [/^(\d+(?:\.\d+)?)\s*(?:gb(?:\/s|ps)?)?$/, {}, 1, 1e5, "Write a rate from 1 to 100000 GB/s, such as 90."],
    tflops: [/^(\d+(?:\.\d+)?)$/, {}, 0.01, 1e5, "Write a rate from 0.01 to 100000, such as 80."],
    speed: [/^(\d{1,5}(?:\.\d+)?)\s*(?:t(?:okens)?\/s|tps)?$/, {}, 0, 1e5, "Write tokens per second, such as 10 or 2.5."],
    users: [/^(\d+)$/, {}, 1, 4096, "Write a whole number from 1 to 4096."],
    layers: [/^(\d+)$/, {}, 0, 4096, "Write a whole number from 0 to 4096."],
    count: [/^(\d+)$/, {}, 1, MOST_DEVICES, `Write a whole number from 1 to ${MOST_DEVICES}.`],
  };

  // Return the rows of the form for these devices. Equal neighbours share a row.
  function rowsOf(devices) {
    const rows = [];
    devices.forEach((device, index) => {
      const last = devices[index - 1], same = last?.model === device.model && last.memory_gib === device.memory_gib;
      if (same) rows.at(-1).count = String(Number(rows.at(-1).count) + 1);
      else rows.push({ ...(device.row ?? { gpu: family(device.model), memory: String(device.memory_gib) }), count: "1" });
    });
    return rows;
  }

  function read(hash) {
    const link = new URLSearchParams(hash.slice(1)), given = (keys, suffix = "") => Object.fromEntries(keys.filter((key) => link.has(key + suffix)).map((key) => [key, link.get(key + suffix)]));
    const rows = link.getAll("gpu").slice(0, MOST_DEVICES).map((name, index) => {
      const gpu = family(name), memory = name.match(/(\d+(?:\.\d+)?)GB$/)?.[1] ?? String(versions(gpu)[0]?.memory_gib ?? "");
      return { gpu, memory, count: "1", ...given(ROW_KEYS, `-${index}`) };
    });
    const unknown = rows.filter(({ gpu }) => gpu !== CUSTOM && !versions(gpu).length).map(({ gpu }) => `gpu=${gpu}`);
    return { ...given(KEYS), rows: rows.length && !unknown.length ? rows : rowsOf(DATA.machines[0]), unknown };
  }

  function write(typed) {
    const pairs = KEYS.map((key) => [key, typed[key]]);
    typed.rows.forEach((row, index) => pairs.push(["gpu", row.gpu], ...ROW_KEYS.map((key) => [`${key}-${index}`, key === "count" && row.count === "1" ? null : row[key]])));
    return `#${new URLSearchParams(pairs.filter(([, value]) => typeof value === "string"))}`;
  }

  // Return what a row of the form stands for. `number` reads one of its fields.
  function deviceOf(row, number) {
    const gib = number("memory", "memory"), sized = { memory_gib: gib, memory_bytes: Math.floor(gib * 2 ** 30) };
    if (row.gpu !== CUSTOM) {
      const known = nearest(versions(row.gpu), "memory_gib", gib);
      return known.memory_gib === gib ? known : { ...known, ...sized, name: `${row.gpu} ${gib}GB` };
    }
    const backend = Object.hasOwn(KINDS, row.kind) ? row.kind : "CUDA", model = row.name?.trim() || "My device", bandwidth = number("bandwidth", "bandwidth");
    const tflops = number("tflops", "tflops", nearest(DATA.devices.filter((device) => device.backend === backend), "bandwidth_gbs", bandwidth).tflops);
    return { ...sized, row, model, backend, tflops, name: `${model} ${gib}GB`, bandwidth_gbs: bandwidth, hbm: false, unified: ["Metal", "CPU"].includes(backend), reserve_bytes: null };
  }

  // Work out what the typed choices mean. If any is bad, `errors` says why by the field's id, and there is no `setup`.
  function resolve(typed) {
    const errors = {}, ignored = [...typed.unknown];
    const chosen = (key, things, nameOf = (thing) => thing.name, fallback = things[0]) => {
      const found = things.find((thing) => nameOf(thing) === typed[key]);
      if (!found && typeof typed[key] === "string") ignored.push(`${key}=${typed[key]}`);
      return found ?? fallback;
    };
    const number = (id, text = "", reader, ifEmpty) => {
      const [pattern, units, least, most, message] = READERS[reader], found = text.trim().toLowerCase().match(pattern);
      const value = found ? Number(found[1].replace(/[,_]/g, "")) * (units[found[2]] ?? 1) : NaN;
      if (ifEmpty !== undefined && !text.trim()) return ifEmpty;
      if (!(value >= least && value <= most)) errors[id] = message;
      return value;
    };
    const model = chosen("model", DATA.models), devices = [];
    const made = model.variants.filter(({ method }) => method !== "reference");
    const server = chosen("engine", DATA.servers, undefined, DATA.servers.find(({ name }) => made.some(({ files }) => files[name])));
    const rows = typed.rows.map((row, index) => {
      const own = (key, ...rest) => number(`${key}-${index}`, row[key], ...rest), device = deviceOf(row, own), count = device.unified ? 1 : own("count", "count");
      if (Model.capacity(device) <= 0) errors[`memory-${index}`] ??= "The driver and the system need all of that. Write a larger size.";
      if (devices.length + count > MOST_DEVICES) errors[`${device.unified ? "gpu" : "count"}-${index}`] ??= `A machine has at most ${MOST_DEVICES} devices.`;
      else if (!errors[`count-${index}`]) devices.push(...Array(count).fill(device));
      return device;
    });
    const hasHost = server.offloads && !rows[0].unified, hasExperts = hasHost && model.anatomy?.experts > 0;
    const values = { ...typed, ram: typed.ram ?? String(DATA.ram ?? ""), context: typed.context ?? Words.count(model.context), sequences: typed.sequences ?? "1" };
    const field = (key, ...rest) => number(key, values[key] ?? "", ...rest), same = (text) => text;
    const askedContext = field("context", "tokens");
    const setup = {
      devices,
      engine: server.name,
      context: Math.min(askedContext, model.anatomy?.native_context || askedContext),
      sequences: field("sequences", "users"),
      cache: chosen("cache", server.caches.map(([kind]) => kind), same, "f16"),
      ramGib: hasHost ? field("ram", "ram", null) : null,
      ramBandwidth: hasHost ? field("ram_bandwidth", "bandwidth", DATA.host.bandwidth_gbs) : DATA.host.bandwidth_gbs,
      minTps: hasHost ? field("min_speed", "speed", DATA.constants.USABLE_TPS) : DATA.constants.USABLE_TPS,
      gpuLayers: hasHost ? field("gpu_layers", "layers", null) : null,
      cpuExperts: hasExperts ? field("cpu_experts", "layers", 0) : 0,
    };
    return {
      model, server, rows, hasHost, hasExperts, askedContext, errors, ignored,
      values: { ...values, model: model.name, engine: server.name, cache: setup.cache },
      setup: Object.keys(errors).length ? null : setup,
      variant: chosen("variant", model.variants, undefined, null),
      compared: chosen("compared", model.variants, undefined, null),
      text: chosen("text", model.texts),
      test: chosen("test", ["decode", "prefill"], same),
    };
  }

  // Return what the reader would type to make these changes to a setup.
  function typedFor({ devices, ...changes }) {
    const keys = { ramGib: "ram", gpuLayers: "gpu_layers", cpuExperts: "cpu_experts" };
    const typed = Object.fromEntries(Object.entries(changes).map(([key, value]) => [keys[key] ?? key, value ? String(value) : null]));
    return devices ? { ...typed, rows: rowsOf(devices) } : typed;
  }

  return { CUSTOM, KINDS, family, read, resolve, rowsOf, typedFor, versions, write };
})();

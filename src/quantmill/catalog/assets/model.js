// This repeats the fit model of quantmill/fit, function for function. A test in Chromium holds the two to the same figures.
const Model = (() => {
  const FIT = DATA.constants, { MIB, GIB, MICRO_BATCH: BATCH, CONTEXT_STEP: STEP, LINK_BYTES_PER_SECOND: LINK } = FIT;
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const dot = (work, costs) => sum(work.map((amount, i) => amount * costs[i]));
  const roundUp = (tokens, step) => Math.ceil(tokens / step) * step;
  const isVllm = (setup) => setup.engine === "vllm";
  const cacheBits = (setup) => new Map(serverOf(setup).caches).get(setup.cache);
  const serverOf = (setup) => DATA.servers.find(({ name }) => name === setup.engine);
  const offloads = (setup) => setup.gpuLayers !== null || setup.cpuExperts > 0;
  const canOffload = (setup) => serverOf(setup).offloads && !setup.devices[0].unified;
  const held = (share, end) => share.weights + share.cache + share.working[end];

  function capacity(device) {
    const bytes = device.memory_bytes, { usable } = DATA;
    const part = ([numerator, denominator]) => Math.floor((bytes * numerator) / denominator);
    if (device.reserve_bytes !== null) return bytes - device.reserve_bytes;
    if (device.backend === "Metal") return part(device.memory_gib > usable.small_mac_gib ? usable.large_mac : usable.small_mac);
    return device.unified ? part(usable.unified) : bytes - usable.driver_bytes;
  }

  function describe(devices) {
    const alike = devices.length > 1 && devices.every((device) => device.name === devices[0].name);
    return alike ? `${devices.length}x ${devices[0].name}` : devices.map((device) => device.name).join(" + ");
  }

  function problem(model, setup, sizes) {
    const { devices } = setup;
    if (devices.length > 1 && devices.some((device) => device.unified)) return "A Mac, a CPU or another device with unified memory is not combined with others.";
    if (cacheBits(setup) === undefined) return `${serverOf(setup).title} has no ${setup.cache} cache.`;
    if (cacheBits(setup) < 16 && !isVllm(setup) && !model.quantizable_cache) return "This model's heads do not divide into the blocks of a quantized cache.";
    if (setup.cache === "iq4_nl" && devices[0].backend !== "CPU") return "With an iq4_nl cache, llama.cpp computes attention on the CPU. A q4_0 cache has the same size.";
    if (FIT.SLOW_GPU_CACHES.includes(setup.cache) && ["CUDA", "ROCm"].includes(devices[0].backend)) return `Default builds of llama.cpp are slow with a ${setup.cache} cache on this GPU. Choose q8_0 or q4_0.`;
    if (setup.engine === "llama.cpp" && setup.sequences > FIT.MOST_SEQUENCES) return `llama.cpp serves at most ${FIT.MOST_SEQUENCES} users at once. Choose fewer, or vLLM.`;
    if (setup.cpuExperts && !model.experts) return "This model has no experts to keep on the CPU.";
    if (offloads(setup) && !canOffload(setup)) return "Only llama.cpp on a GPU with its own memory can keep a part on the CPU.";
    if (setup.engine === "mlx-lm" && devices[0].backend !== "Metal") return `mlx-lm is modelled only on Apple silicon, which ${devices[0].name} is not.`;
    return isVllm(setup) ? vllmProblem(model, devices, sizes?.group_size ?? 1) : null;
  }

  function vllmProblem(model, devices, group) {
    const count = devices.length, old = devices.find((device) => device.too_old_for_vllm);
    if (["Metal", "CPU"].includes(devices[0].backend)) return `vLLM is not modelled on ${devices[0].name}.`;
    if (old) return `vLLM needs a compute capability of 7.5, which ${old.name} lacks.`;
    if (devices.some((device) => device.backend !== devices[0].backend)) return "vLLM cannot use GPUs of different makers together.";
    if (model.layers.some((layer) => layer.heads % count || (layer.kv_heads % count && count % layer.kv_heads))) return `vLLM cannot share this model's heads between ${count} GPUs.`;
    if (model.sliced_columns % count) return `vLLM cannot share this model's matrices between ${count} GPUs.`;
    if (count > 1 && model.sliced_columns % (count * group)) return `vLLM cannot share this file's groups of ${group} between ${count} GPUs.`;
    return null;
  }

  function cells(window, setup) {
    const shared = setup.devices[0].memory_gib >= FIT.VLLM_LARGE_GIB ? FIT.VLLM_LARGE_BATCH : FIT.VLLM_BATCH;
    const [step, batch] = isVllm(setup) ? [FIT.VLLM_BLOCK, Math.ceil(shared / setup.sequences)] : [STEP, BATCH];
    return roundUp(window ? Math.min(setup.context, window + batch) : setup.context, step);
  }

  function kvBytes(model, setup) {
    const bits = cacheBits(setup) * setup.sequences;
    return model.layers.map((layer) => Math.floor((layer.cached * layer.kv_width * cells(layer.window, setup) * bits) / 8));
  }

  const recurrentBytes = (model, setup) => setup.sequences * sum(model.layers.map((layer) => layer.state_bytes));

  const checkpointBytes = (model, setup) => sum(kvBytes(model, setup).filter((_, i) => model.layers[i].window)) + recurrentBytes(model, setup);

  function workingBytes(model, setup, head, staged) {
    const mask = BATCH * cells(0, setup) * 2, copies = setup.devices.length > 1 ? FIT.PIPELINE_COPIES : 1;
    const widest = Math.max(...model.layers.map((layer) => layer.kv_width * cells(layer.window, setup)));
    const unpacked = 2 * widest * setup.sequences * (cacheBits(setup) !== 16);
    const layer = 4 * BATCH * (8 * model.hidden + 4 * model.widest) + unpacked;
    const logits = 4 * BATCH * (model.vocabulary + 2 * model.hidden) * head;
    return [4 * BATCH * model.widest + mask, layer + logits + (1 + 2 * copies) * mask + staged + FIT.POOL_BYTES];
  }

  function split(totals, first, capacities, working) {
    const before = [0], last = capacities.length - 1;
    totals.forEach((total, i) => before.push(before[i] + total));
    const spans = (load) => {
      const found = [];
      let stop = totals.length;
      for (let index = last; index > 0; index--) {
        let start = Math.max(first, stop - (index === last));
        while (start > first && before[stop] - before[start - 1] + working[index] <= load * capacities[index]) start--;
        found.unshift([start, stop]);
        stop = start;
      }
      return [[first, stop], ...found];
    };
    let low = 0, high = (before.at(-1) + Math.max(...working)) / Math.min(...capacities);
    for (let round = 0; round < 40 && last > 0; round++) {
      const middle = (low + high) / 2, rest = before[spans(middle)[0][1]] - before[first];
      if (rest + working[0] <= middle * capacities[0]) high = middle;
      else low = middle;
    }
    return spans(high);
  }

  function tensorParallel(model, sizes, setup) {
    const count = setup.devices.length;
    const weights = sum(sizes.layer_bytes) + sum(sizes.expert_bytes) + sizes.lookup_bytes - sizes.shared_bytes;
    const kv = kvBytes(model, setup).map((bytes, i) => bytes && Math.floor(bytes / Math.min(count, model.layers[i].kv_heads)));
    const batch = 2 * FIT.VLLM_BATCH * (2 * model.hidden + Math.floor((3 * model.widest) / count)), logits = 8 * model.vocabulary * setup.sequences;
    return setup.devices.map((device) => ({
      device,
      capacity: Math.min(capacity(device), Math.floor(FIT.VLLM_SHARE * device.memory_bytes)),
      span: [0, model.layers.length],
      weights: Math.floor(weights / count),
      cache: sum(kv) + Math.floor(recurrentBytes(model, setup) / count),
      working: [FIT.VLLM_OVERHEAD_BYTES[0] + batch, FIT.VLLM_OVERHEAD_BYTES[1] + (count > 1 ? FIT.VLLM_NCCL_BYTES : 0) + logits + Math.max(4 * batch, logits)],
    }));
  }

  function place(model, sizes, setup) {
    if (isVllm(setup)) return tensorParallel(model, sizes, setup);
    const count = model.layers.length, { devices, cpuExperts } = setup;
    const first = setup.gpuLayers === null ? 0 : Math.max(0, count - setup.gpuLayers);
    const caches = kvBytes(model, setup).map((bytes, i) => bytes + setup.sequences * model.layers[i].state_bytes);
    const weights = sizes.layer_bytes.map((dense, i) => dense + sizes.expert_bytes[i] * (i >= cpuExperts || i < first));
    const staged = Math.max(0, ...weights.slice(0, Math.min(first, count - 1)), ...sizes.expert_bytes.slice(0, cpuExperts));
    const working = devices.map((_, i) => workingBytes(model, setup, i === devices.length - 1, i === 0 ? staged : 0));
    const staging = working[0][1];
    working[0] = working[0].map((bytes, end) => bytes + sizes.companion_bytes[end]);
    const spans = split(weights.map((bytes, i) => bytes + caches[i]), first, devices.map(capacity), working.map((range) => range[1]));
    const share = (device, room, span, range) => (
      { device, capacity: room, span, weights: sum(weights.slice(...span)), cache: sum(caches.slice(...span)), working: range }
    );
    const shares = devices.map((device, i) => share(device, capacity(device), spans[i], working[i]));
    if (devices[0].unified) {
      shares[0].weights += sizes.lookup_bytes - sizes.shared_bytes;
      return shares;
    }
    const inputs = BATCH * (2 * cells(0, setup) + 4 * model.hidden);
    const ram = Math.floor(setup.ramGib * GIB), room = ram ? ram - Math.min(Math.floor(ram / FIT.SYSTEM_RAM_DIVISOR), FIT.MOST_SYSTEM_BYTES) : null;
    const cpu = { ...DATA.host, bandwidth_gbs: setup.ramBandwidth, tflops: (DATA.host.tflops * setup.ramBandwidth) / DATA.host.bandwidth_gbs };
    const high = 3 * inputs * (devices.length > 1 ? FIT.PIPELINE_COPIES : 1) + (cpuExperts ? FIT.POOL_BYTES : 0);
    const host = share(cpu, room, [0, first], [inputs, first ? staging : high]);
    host.weights += sizes.lookup_bytes + sum(sizes.expert_bytes.slice(first, cpuExperts)) - sizes.shared_bytes * (first === count);
    return [...shares, { ...host, onHost: true }];
  }

  function verdict(shares) {
    const limited = shares.filter((share) => share.capacity);
    const [low, high] = [0, 1].map((end) => Math.max(...limited.map((share) => held(share, end) / share.capacity)));
    return high <= FIT.HEADROOM ? "headroom" : high <= 1 ? "fits" : low <= 1 ? "tight" : "does not fit";
  }

  const fits = (model, sizes, setup) => !problem(model, setup, sizes) && ["headroom", "fits"].includes(verdict(place(model, sizes, setup)));

  function most(limit, works) {
    let low = 0, high = limit;
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (works(middle)) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  function longestContext(model, sizes, setup) {
    const limit = model.native_context || setup.context;
    return Math.min(limit, STEP * most(Math.ceil(limit / STEP), (n) => fits(model, sizes, { ...setup, context: n * STEP })));
  }

  function loads(model, sizes, setup, shares, depth, tokens, borrow) {
    const active = model.experts ? model.active_experts / model.experts : 0, touched = 1 - (1 - (sizes.experts ? model.active_experts / sizes.experts : active)) ** tokens;
    const part = isVllm(setup) ? 1 / setup.devices.length : 1, bits = cacheBits(setup);
    return shares.map((share) => {
      const { onHost = false, span: [start, stop] } = share, lent = onHost && borrow;
      const load = { bytes: 0, weights: 0, layers: 0, cache: 0, attention: 0 };
      model.layers.slice(start, onHost ? Math.max(stop, setup.cpuExperts) : stop).forEach((layer, offset) => {
        const index = start + offset, seen = layer.window ? Math.min(depth, layer.window) : depth;
        if (onHost || index >= setup.cpuExperts) {
          load.bytes += part * sizes.expert_bytes[index] * touched;
          load.weights += part * layer.expert_weights * active;
        }
        if (index >= stop) return;
        load.bytes += part * sizes.layer_bytes[index];
        load.weights += part * layer.weights;
        load.layers += layer.weights > 0;
        load.cache += part * ((layer.kv_width * seen * bits) / 8 + 2 * layer.state_bytes);
        load.attention += part * layer.attention_width * seen;
      });
      const device = lent ? shares[0].device : share.device;
      return { ...load, borrowed: load.bytes * lent, bandwidth: device.bandwidth_gbs * 1e9, rate: device.tflops * 1e12, hbm: device.hbm, costs: DATA.costs[device.backend] };
    });
  }

  function estimate(model, sizes, setup, shares, depth) {
    const count = setup.sequences, together = (seconds) => (isVllm(setup) ? Math.max(...seconds) : sum(seconds));
    const decoding = loads(model, sizes, setup, shares, depth, count, false);
    const works = decoding.map((l) => [l.bytes / l.bandwidth, (2 * l.weights * count) / l.rate, (count * l.cache) / l.bandwidth, (2 * l.attention * count) / l.rate, l.layers * FIT.LAYER_SECONDS, (l.bytes / l.bandwidth) * l.hbm]);
    const reading = loads(model, sizes, setup, shares, depth, BATCH, true).map((l) => (
      dot([l.bytes / l.bandwidth / BATCH, (2 * l.weights) / l.rate, (4 * model.widest * l.layers) / l.bandwidth, (2 * l.attention) / l.rate], l.costs[1]) + l.borrowed / LINK / BATCH
    ));
    const shared = isVllm(setup) && shares.length > 1 ? model.layers.length : 0;
    return {
      decode: 1 / (together(works.map((work, i) => dot(work, decoding[i].costs[0]))) + shared * FIT.ALL_REDUCE_SECONDS),
      ceiling: 1 / together(works.map((work) => work[0] + work[2])),
      prefill: 1 / (together(reading) + (8 * model.hidden * shared * (1 - 1 / shares.length)) / LINK),
    };
  }

  function speeds(model, file, setup, shares, depth) {
    const found = { ...estimate(model, file.sizes, setup, shares, depth), source: "estimated" };
    const plain = (isVllm(setup) || setup.sequences === 1) && !offloads(setup);
    const names = JSON.stringify(setup.devices.map((device) => device.name));
    const [best] = file.timings
      .filter((timing) => plain && JSON.stringify(timing.devices) === names && timing.cache_type === setup.cache)
      .sort((a, b) => Math.abs(a.sequences - setup.sequences) - Math.abs(b.sequences - setup.sequences) || Math.abs(a.depth - depth) - Math.abs(b.depth - depth) || b.decode_tps - a.decode_tps);
    if (!best) return found;
    const there = estimate(model, file.sizes, { ...setup, sequences: best.sequences }, shares, best.depth);
    return {
      decode: (found.decode * best.decode_tps) / there.decode,
      prefill: (found.prefill * best.prefill_tps) / there.prefill,
      ceiling: found.ceiling,
      source: best.depth === depth && best.sequences === setup.sequences ? "measured" : "scaled",
    };
  }

  const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

  function spareRamFlags(model, setup, ram) {
    const usual = FIT.PROMPT_CACHE_MIB * MIB, each = checkpointBytes(model, setup);
    const spare = ram.capacity ? Math.max(0, ram.capacity - held(ram, 1)) : 2 * usual;
    const count = each && Math.min(Math.floor(spare / 2 / each), FIT.MOST_CHECKPOINTS);
    const cache = Math.floor(Math.min(spare - count * each, usual) / MIB);
    return [...(each ? ["--ctx-checkpoints", count] : []), ...(ram.capacity ? ["--cache-ram", cache] : [])];
  }

  // Each returns the words of a server's command. A file on the Hub is fetched from there.
  const LAUNCH = {
    "llama.cpp": ({ path, hub, flags }, setup, shares, model) => {
      const source = !hub ? ["-m", path, ...flags] : hub.tag ? ["-hf", `${hub.repo}:${hub.tag}`] : ["-hf", hub.repo, "-hff", hub.files[0]];
      const layers = setup.devices[0].backend === "CPU" ? 0 : setup.gpuLayers ?? 999;
      const words = ["llama-server", ...source, "-c", roundUp(setup.context, STEP) * setup.sequences, "-np", setup.sequences, "-ngl", layers, "-fa", "on"];
      if (setup.devices.length > 1) words.push("-ts", shares.slice(0, -1).map(({ span }) => span[1] - span[0]).join());
      if (setup.cache !== "f16") words.push("-ctk", setup.cache, "-ctv", setup.cache);
      if (setup.cpuExperts) words.push("--n-cpu-moe", setup.cpuExperts);
      return [...words, ...spareRamFlags(model, setup, shares.at(-1))];
    },
    vllm: ({ path, hub }, setup) => {
      const words = ["vllm", "serve", hub?.repo ?? path, "--max-model-len", setup.context, "--max-num-seqs", setup.sequences];
      if (setup.devices.length > 1) words.push("--tensor-parallel-size", setup.devices.length);
      if (setup.cache === "fp8") words.push("--kv-cache-dtype", "fp8");
      return words;
    },
    "mlx-lm": ({ path, hub }, setup, [share]) => {
      const caches = share.cache + Math.max(0, share.capacity - held(share, 1));
      const words = ["mlx_lm.server", "--model", hub?.repo ?? path, "--decode-concurrency", setup.sequences, "--prompt-concurrency", 1];
      return [...words, "--prefill-step-size", BATCH, "--prompt-cache-bytes", `${Math.floor(caches / 1e6)}MB`];
    },
  };

  function assess(model, file, asked) {
    const setup = Offload.settle(model, file.sizes, asked);
    const shares = place(model, file.sizes, setup), kv = sum(kvBytes(model, setup)), recurrent = recurrentBytes(model, setup);
    const found = verdict(shares), at = (depth) => (found === "does not fit" ? null : speeds(model, file, setup, shares, depth));
    return {
      setup, shares, kv, recurrent,
      offload: Offload.describe(model, setup),
      total: [0, 1].map((end) => file.sizes.file_bytes + kv + recurrent + sum(shares.map((share) => share.working[end]))),
      verdict: found,
      ramNeeded: offloads(setup) ? held(shares.at(-1), 1) : null,
      empty: at(0),
      full: at(setup.context),
      command: file.path || file.hub ? [...LAUNCH[setup.engine](file, setup, shares, model), ...serverOf(setup).address].map(String).map(quote).join(" ") : null,
    };
  }

  return { assess, canOffload, capacity, describe, estimate, fits, held, longestContext, most, offloads, place, problem, quote, serverOf, speeds };
})();

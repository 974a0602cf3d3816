// Plotly reads its labels as markup, so every name is escaped on the way in.
const Charts = (() => {
  const COLOURS = ["#3b7dd8", "#e0782d", "#2f9e6e", "#b562d1", "#d8505f", "#22a2b5", "#a98a1f", "#8a8fa3"];
  const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star"];
  const inert = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

  function draw(id, traces, { xaxis, yaxis, ...more }, missing) {
    const element = document.getElementById(id), note = document.getElementById(`${id}-missing`);
    note.textContent = window.Plotly ? missing : "The charts need plotly.min.js beside this page.";
    element.hidden = !(note.hidden = Boolean(window.Plotly && traces.length));
    if (element.hidden) return;
    const axis = (own) => ({ gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true, ...own, title: { text: own.title } });
    const layout = {
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", margin: { l: 8, r: 8, t: 8, b: 8 }, hovermode: "closest",
      font: { color: colour("text"), family: getComputedStyle(document.body).fontFamily, size: 12 },
      legend: { orientation: "h", y: 1.02, yanchor: "bottom" }, height: 400, xaxis: axis(xaxis), yaxis: axis(yaxis), ...more,
    };
    Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
  }

  // Ticks at 1, 2 and 5 would leave a narrow range without any.
  function logAxis(title, traces) {
    const values = traces.flatMap((trace) => trace.y), wide = Math.max(...values) > 5 * Math.min(...values);
    return { title, type: "log", tickformat: ",~g", minorloglabels: "complete", ...(wide ? { dtick: "D2" } : {}) };
  }

  function quality(model, corpus) {
    const points = model.variants.filter((v) => v.bytes && v.divergence[corpus]?.kld > 0).sort((a, b) => a.bytes - b.bytes);
    const [unit, scale] = points.some((v) => v.bytes >= 1e9) ? ["GB", 1e9] : ["MB", 1e6];
    const at = (some) => ({ x: some.map((v) => v.bytes / scale), y: some.map((v) => v.divergence[corpus].kld) });
    const beaten = (variant) => Object.hasOwn(variant.dominated_by, corpus);
    const front = { ...at(points.filter((v) => !beaten(v))), name: "Pareto front", mode: "lines", hoverinfo: "skip", line: { color: colour("faint"), width: 1.5 } };
    const series = [...new Set(points.map((v) => v.method))].sort().flatMap((method, index) => [false, true].map((dominated) => {
      const some = points.filter((v) => v.method === method && beaten(v) === dominated), color = COLOURS[index % COLOURS.length];
      return {
        ...at(some), name: inert(method) + (dominated ? ", dominated" : ""), mode: points.length <= 12 ? "markers+text" : "markers", cliponaxis: false,
        text: some.map((v) => inert(v.name)), textposition: "top right", hoverinfo: "text",
        hovertext: some.map((v) => `${inert(v.name)}<br>KLD ${v.divergence[corpus].kld.toPrecision(3)}${dominated ? `<br>dominated by ${inert(v.dominated_by[corpus])}` : ""}`),
        marker: { color, size: 10, symbol: SYMBOLS[index % SYMBOLS.length] + (dominated ? "-open" : "") },
        error_y: { array: some.map((v) => 1.96 * (v.divergence[corpus].kld_stderr ?? 0)), color, thickness: 1.2, width: 5 },
      };
    }));
    const sizes = at(points).x, margin = 0.14 * (sizes.at(-1) - sizes[0] || sizes[0]);
    const axes = { xaxis: { title: `File size, ${unit}`, range: [sizes[0] - margin / 2, sizes.at(-1) + 2 * margin] }, yaxis: logAxis("KL divergence, nats", series) };
    draw("quality-chart", [front, ...series].filter((trace) => trace.x.length), axes, "No divergence was measured for this model.");
  }

  // `estimate(variant, depth)` gives the speeds on the chosen devices, or null.
  function speed(model, shown, test, context, estimate) {
    const variants = model.variants.filter((variant) => variant.sizes || variant.speed.length), machines = [], traces = [];
    const deepest = Math.max(context, ...variants.flatMap((variant) => variant.speed.map((run) => run.depth)));
    const depths = Array.from({ length: 17 }, (_, i) => Math.round((deepest * i) / 16));
    variants.forEach((variant, index) => {
      const color = COLOURS[index % COLOURS.length], name = inert(variant.name), own = [];
      const series = { name, legendgroup: String(index), hoverinfo: "text", visible: index < COLOURS.length || variant === shown || "legendonly" };
      const best = new Map();
      for (const run of variant.speed) {
        const machine = Words.machine(run), runs = best.get(machine) ?? best.set(machine, new Map()).get(machine);
        if (!(runs.get(run.depth)?.[`${test}_tps`] > run[`${test}_tps`])) runs.set(run.depth, run);
        if (!machines.includes(machine)) machines.push(machine);
      }
      for (const [machine, byDepth] of best) {
        const runs = [...byDepth.values()].sort((a, b) => a.depth - b.depth), y = runs.map((run) => run[`${test}_tps`]);
        own.push({
          ...series, x: runs.map((run) => run.depth), y, mode: "lines+markers", line: { color }, cliponaxis: false,
          marker: { size: 8, symbol: SYMBOLS[machines.indexOf(machine) % SYMBOLS.length] }, error_y: { array: runs.map((run) => run[`${test}_stdev_tps`]), thickness: 1 },
          hovertext: y.map((tps) => `${name}: ${tps.toFixed(1)} tokens/s<br>measured on ${inert(machine)}${runs[0].note ? `<br>${runs[0].note}` : ""}`),
        });
      }
      const estimates = variant.sizes ? depths.map((depth) => estimate(variant, depth)?.[test]) : [];
      if (estimates[0]) {
        own.push({ ...series, x: depths, y: estimates, mode: "lines", line: { color, dash: "dash", width: 1.5 }, hovertext: estimates.map((tps) => `${name}: ${Words.rate(tps)} tokens/s, estimated`) });
      }
      traces.push(...own.map((trace, i) => ({ ...trace, showlegend: i === 0 })));
    });
    const axes = { showlegend: true, xaxis: { title: "Tokens in the context" }, yaxis: logAxis("Tokens per second", traces) };
    draw("speed-chart", traces, axes, "There are no speeds for this model.");
  }

  function bits(model, variant) {
    const cells = (variant?.kinds ?? []).map((kind, i) => {
      const [, layer, part] = model.tensors[i].match(/^blk\.(\d+)\.(.*)/) ?? [null, "–", model.tensors[i]];
      return { layer, part: inert(part), name: inert(model.tensors[i]), kind: model.kinds[kind][0], bits: model.kinds[kind][1] };
    });
    for (const [name, kind] of Object.entries(variant?.layers ?? {})) {
      const [, layer, part] = name.replace(/\.weight$/, "").match(/\.(\d+)\.(.*)/) ?? [null, "–", name];
      cells.push({ layer, part: inert(part), name: inert(name), kind, bits: Number(kind.match(/\d+/)) });
    }
    const layers = [...new Set(cells.map((cell) => cell.layer))].sort((a, b) => (a === "–" ? -1 : b === "–" ? 1 : a - b));
    const parts = [...new Set(cells.map((cell) => cell.part))], found = new Map(cells.map((cell) => [`${cell.part} ${cell.layer}`, cell]));
    const grid = (value) => parts.map((part) => layers.map((layer) => (found.has(`${part} ${layer}`) ? value(found.get(`${part} ${layer}`)) : null)));
    const map = {
      type: "heatmap", x: layers, y: parts, z: grid((cell) => cell.bits), text: grid((cell) => `${cell.name}<br>${cell.kind}, ${+cell.bits.toFixed(2)} bits`),
      hoverinfo: "text", hoverongaps: false, xgap: 1, ygap: 1, zmin: 1.5, zmax: 9, colorscale: "Viridis",
      colorbar: { title: { text: "Bits" }, thickness: 10, outlinewidth: 0, tickvals: [2, 4, 6, 8, 9], ticktext: ["2", "4", "6", "8", "9+"] },
    };
    const axes = { height: 110 + 22 * parts.length, xaxis: { title: "Layer", type: "category", nticks: Math.floor(innerWidth / 50), showgrid: false, tickangle: 0 }, yaxis: { type: "category", autorange: "reversed", showgrid: false, dtick: 1 } };
    draw("bits-chart", cells.length ? [map] : [], axes, "This variant has no file.");
  }

  return { bits, quality, speed };
})();

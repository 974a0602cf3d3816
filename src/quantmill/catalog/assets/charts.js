// The charts are SVG, drawn to the width of their box. Their colours come from the style sheet.
const Charts = (() => {
  const COLOURS = 8, HEIGHT = 340, LEFT = 58, BOTTOM = 42, LETTER = 6.6, CAP = 7;
  const colour = (index) => `var(--series-${index % COLOURS})`;
  const extent = (values) => [Math.min(...values), Math.max(...values)];

  function svg(tag, attributes, ...children) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    element.append(...present(children));
    return element;
  }

  const legend = (entries) => make("p", { className: "note key" }, entries.map(([label, background]) => make("span", {}, make("i", { style: `background:${background}` }), label)));

  function linearTicks([low, high], most) {
    const power = 10 ** Math.floor(Math.log10((high - low) / most)), step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (high - low) / size <= most);
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  }

  function logTicks([low, high]) {
    const first = Math.floor(Math.log10(low)), decades = Math.ceil(Math.log10(high)) - first + 1, factors = high / low > 3000 ? [1] : [1, 2, 5];
    return Array.from({ length: decades }, (_, index) => factors.map((factor) => factor * 10 ** (first + index))).flat().filter((tick) => tick >= low && tick <= high);
  }

  // Draw the axes in a box, and return the picture with the functions that place a value in it.
  function frame(id, label, across, up) {
    const width = $(id).clientWidth, bottom = HEIGHT - BOTTOM, warp = up.log ? Math.log : Number;
    const x = (value) => LEFT + ((value - across.range[0]) / (across.range[1] - across.range[0])) * (width - LEFT - 16);
    const y = (value) => bottom - ((warp(value) - warp(up.range[0])) / (warp(up.range[1]) - warp(up.range[0]))) * (bottom - 10);
    const picture = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label },
      linearTicks(across.range, Math.max(2, (width - LEFT) / 75)).map((tick) => [svg("path", { class: "grid", d: `M${x(tick)} 10V${bottom}` }), svg("text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, Words.count(tick))]),
      (up.log ? logTicks(up.range) : linearTicks(up.range, 7)).map((tick) => [svg("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${width - 16}` }), svg("text", { x: LEFT - 5, y: y(tick) + 4, "text-anchor": "end" }, Words.count(tick))]),
      svg("text", { x: (LEFT + width) / 2, y: HEIGHT - 6, "text-anchor": "middle" }, across.title),
      svg("text", { transform: `translate(10 ${bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, up.title));
    return { picture, x, y, width, line: (points) => `M${points.map(([a, b]) => `${x(a)} ${y(b)}`).join("L")}` };
  }

  // Put each name in the nearest free place, with a line to its point. A name with no such place is left out.
  function labels(points, width) {
    const taken = points.map(({ x, top, bottom }) => [x - CAP, top - 4, 2 * CAP, bottom - top + 8]), bottom = HEIGHT - BOTTOM;
    const overlap = ([x, y, w, h], [a, b, c, d]) => x < a + c && a < x + w && y < b + d && b < y + h;
    const isFree = (box) => box[0] >= LEFT && box[0] + box[2] <= width && box[1] >= 0 && box[1] + box[3] <= bottom && !taken.some((other) => overlap(box, other));
    const written = [], dots = points.map(({ x, y }) => [x - 4, y - 4, 8, 8]);
    return points.map(({ x, y, name }, index) => {
      const w = LETTER * name.length + 2;
      for (const distance of [13, 22, 34, 48, 64, 84, 110]) {
        for (const degrees of [-30, 150, 0, 180, -60, 120, 30, -150, -90, 90]) {
          const [dx, dy] = [Math.cos, Math.sin].map((part) => part((degrees * Math.PI) / 180)), [endX, endY] = [x + distance * dx, y + distance * dy];
          const box = Math.abs(degrees) === 90 ? [endX - w / 2, endY - (dy < 0 ? 13 : 0), w, 13] : [endX - (dx < 0 ? w : 0), endY - 6.5, w, 13];
          const leader = Array.from({ length: Math.floor((distance - 6) / 3) }, (_, step) => [x + (6 + 3 * step) * dx - 1, y + (6 + 3 * step) * dy - 1, 2, 2]);
          const crossed = [...written, ...dots.filter((dot, other) => other !== index && !overlap(dot, dots[index]))];
          if (!isFree(box) || leader.some((piece) => crossed.some((other) => overlap(piece, other)))) continue;
          taken.push(box, ...leader.slice(0, -1));
          written.push(box);
          return svg("g", { class: "name" }, svg("path", { class: "leader", d: `M${x + 4 * dx} ${y + 4 * dy}L${endX} ${endY}` }), svg("text", { class: "label", x: box[0] + 1, y: box[1] + 10.5 }, name));
        }
      }
      return null;
    });
  }

  function quality(view, pick) {
    const { model, text } = view, score = (variant) => variant.scores[text?.name];
    const variants = model.variants.filter((variant) => variant.bytes && score(variant)?.kld > 0).sort((a, b) => a.bytes - b.bytes);
    if (!variants.length) return fill("quality-chart", Parts.note("No divergence was measured for this model."));
    const [unit, scale] = variants.at(-1).bytes >= 1e9 ? ["GB", 1e9] : ["MB", 1e6];
    const [left, right] = extent(variants.map((variant) => variant.bytes / scale)), margin = 0.1 * (right - left || right), [low, high] = extent(variants.map((variant) => score(variant).kld));
    const range = [low / 1.7, high * 1.7], across = { title: `File size, ${unit}`, range: [Math.max(0, left - margin), right + margin] };
    const { picture, x, y, width, line } = frame("quality-chart", "KLD against file size. The table of variants has the figures.", across, { title: `KLD on ${text.label}`, log: true, range });
    const groupOf = ({ method, kind }) => kind ?? method, groups = [...new Set(["stock", "tuned", "existing", ...variants.map(groupOf)])];
    if (text.baseline.length > 1) picture.append(svg("path", { class: "line baseline", stroke: colour(0), d: line(text.baseline.map(([bytes, kld]) => [bytes / scale, kld])) }));
    const points = variants.map((variant) => {
      const { kld, interval } = score(variant), [bottom, top] = (interval ?? [kld, kld]).map((end) => y(Math.min(Math.max(end, range[0]), range[1])));
      return { variant, name: variant.name + (variant.rejected ? " (rejected)" : ""), x: x(variant.bytes / scale), y: y(kld), top, bottom, fill: colour(groups.indexOf(groupOf(variant))) };
    });
    for (const { variant, x: cx, y: cy, top, bottom, fill: stroke } of points) {
      const { kld, interval } = score(variant), runs = ["headroom", "fits"].includes(Tables.assess(view, variant).fit?.verdict);
      const bar = interval && svg("path", { class: "interval", stroke, d: `M${cx - CAP} ${top}h${2 * CAP}M${cx} ${top}V${bottom}M${cx - CAP} ${bottom}h${2 * CAP}` });
      const title = svg("title", {}, `${variant.name}: ${Words.size(variant.bytes)}, KLD ${Words.kld(kld)}${interval ? ` (${Words.interval(interval)})` : ""}`);
      const point = svg("circle", { class: "point", cx, cy, r: 3, stroke, fill: runs ? stroke : "var(--card)" }, title);
      point.onclick = () => Page.open(variant);
      picture.append(...present([variant.name === pick?.name && svg("circle", { class: "ring", cx, cy, r: 10 }), bar, point]));
    }
    const weight = ({ variant }) => 4 * (variant.method === "tuned") + 2 * (variant.name === pick?.name) + (variant.method === "existing");
    picture.append(...present(labels(points.sort((a, b) => weight(b) - weight(a)), width)));
    const used = groups.map((group, index) => [group, colour(index)]).filter(([group]) => variants.some((variant) => groupOf(variant) === group));
    fill("quality-chart", picture, legend(used.map(([group, background]) => [Parts.term(group), background])), view.setup && Parts.note(`A filled point fits ${Words.setup(view.setup)}.`, pick && variants.some(({ name }) => name === pick.name) && " The ringed one is recommended."));
  }

  // The lines are the fit model's alone. Measurements are of other machines as a rule, so they have a section of their own.
  function speed({ model, setup, test }) {
    if (!setup) return fill("speed-chart", Parts.note("There are no estimates until the marked choices are right."));
    const files = Answer.decide(model, setup).options ?? [], shown = files.slice(0, COLOURS);
    if (!files.length) return fill("speed-chart", Parts.note(`No file surely fits ${Words.setup(setup)}, so there is no speed to show.`));
    const lines = shown.map(({ file, setup: own }) => {
      const shares = Model.place(model.anatomy, file.sizes, own), depths = Array.from({ length: 17 }, (_, index) => (setup.context * index) / 16);
      return depths.map((depth) => [depth, Model.speeds(model.anatomy, file, own, shares, depth)[test]]);
    });
    const top = 1.08 * Math.max(...lines.flat().map(([, tps]) => tps));
    const { picture, line } = frame("speed-chart", "Estimated speed against the tokens in the context. The table of variants has the figures.", { title: "Tokens in the context", range: [0, setup.context] }, { title: "Tokens per second", range: [0, top] });
    picture.append(...lines.map((points, index) => svg("path", { class: "line estimated", stroke: colour(index), d: line(points) }, svg("title", {}, shown[index].file.name))));
    const which = files.length > shown.length ? `the best ${shown.length} of the files` : "the files";
    fill("speed-chart", picture, legend(shown.map(({ file, needsRam }, index) => [file.name + (needsRam ? ", partly in RAM" : ""), colour(index)])), Parts.note(`These are estimates, for ${which} that fit ${Words.setup(setup)}.`));
  }

  function bits(model, variant) {
    const cells = (variant.kinds ?? []).map((index, i) => ({ name: model.tensors[i], kind: model.kinds[index][0], bits: model.kinds[index][1] }));
    cells.push(...Object.entries(variant.layers ?? {}).map(([name, kind]) => ({ name: name.replace(/\.weight$/, ""), kind, bits: Number(kind.match(/\d+/)) })));
    if (($("bits").hidden = !cells.length)) return;
    for (const cell of cells) [, cell.layer, cell.part] = cell.name.match(/\.(\d+)\.(.*)/) ?? [null, null, cell.name];
    const parts = [...new Set(cells.map(({ part }) => part))], depth = 1 + Math.max(...cells.map(({ layer }) => Number(layer)));
    const width = $("bits-chart").clientWidth, left = Math.min(width / 2, 8 + LETTER * Math.max(...parts.map((part) => part.length))), step = (width - left - 8) / depth, bottom = 18 * parts.length;
    const kinds = [...new Map(cells.map((cell) => [cell.kind, cell])).values()].sort((a, b) => a.bits - b.bits || a.kind.localeCompare(b.kind));
    // Types go from dark to light by their rank, so that two with the same bits differ too.
    const shade = (cell) => ((share) => `oklch(${0.42 + 0.46 * share} 0.15 ${330 - 250 * share})`)((kinds.findIndex(({ kind }) => kind === cell.kind) + 0.5) / kinds.length);
    const box = (cell) => ({ x: left + step * cell.layer, y: 18 * parts.indexOf(cell.part), width: (cell.layer === null ? depth : 1) * step - (step > 4), height: 17, fill: shade(cell) });
    const picture = svg("svg", { width, height: bottom + 36, role: "img", "aria-label": "Bits by layer and tensor. The list above counts the tensors of each type." },
      parts.map((part, row) => svg("text", { x: left - 6, y: 18 * row + 13, "text-anchor": "end" }, part)),
      cells.map((cell) => svg("rect", box(cell), svg("title", {}, `${cell.name}: ${cell.kind}`))),
      linearTicks([0, Math.max(1, depth - 1)], Math.max(2, (width - left) / 50)).filter((tick) => Number.isInteger(tick) && tick < depth).map((tick) => svg("text", { x: left + step * (tick + 0.5), y: bottom + 14, "text-anchor": "middle" }, tick)),
      svg("text", { x: (left + width) / 2, y: bottom + 32, "text-anchor": "middle" }, "Layer"));
    fill("bits-chart", picture, legend(kinds.map((cell) => [`${cell.kind}, ${Number(cell.bits.toFixed(2))} bits`, shade(cell)])));
  }

  return { bits, quality, speed };
})();

// This file words figures as quantmill/text.py does, and makes elements that hold user text only as text.
const Words = {
  size: (bytes) => (Math.abs(bytes) >= 1e9 ? `${(bytes / 1e9).toFixed(2)} GB` : `${(bytes / 1e6).toFixed(1)} MB`),
  memory: (...sizes) => `${sizes.map((bytes) => (bytes / 2 ** 30).toFixed(Math.max(...sizes) >= 10 * 2 ** 30 ? 1 : 2)).join("–")} GiB`,
  count: (number) => number.toLocaleString("en", { maximumFractionDigits: 9 }),
  some: (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`,
  percent: (share) => `${(100 * share).toFixed(1)}%`,
  rate: (tps) => `~${Words.count(Number(tps.toPrecision(2)))}`,
  capital: (text) => `${text[0].toUpperCase()}${text.slice(1)}`,
  sentence: (text) => `${Words.capital(text)}.`,
  kld: (kld) => (kld ? kld.toPrecision(3) : "0"),
  interval: ([low, high]) => [low, high].map((end) => end.toPrecision(high / low < 1.1 ? 3 : 2)).join("–"),
  isHeavy: (kld) => kld > 0.2,
  loss: (kld) => (kld < 0.01 ? "hard to tell from the original" : kld <= 0.05 ? "a small loss" : Words.isHeavy(kld) ? "a heavy loss" : "a noticeable loss"),
  machine: ({ hardware, engine }) => `${[...hardware.gpus, `${hardware.cpu} (${Words.some(hardware.threads, "thread")})`].join(" + ")}, in ${engine.runtime}`,
  engine: (engine) => `${engine.runtime} ${engine.version} (${engine.origin}${engine.commit ? `, commit ${engine.commit}` : ""}), ${engine.backend} backend`,
  settings: (settings) => Object.entries(settings).filter(([, value]) => value !== null).map(([key, value]) => `${key}: ${value}`).join(", ") || "defaults",

  // Name every choice that a verdict depends on.
  setup(setup) {
    const machine = Model.describe(setup.devices) + (setup.ramGib ? ` with ${setup.ramGib} GB of RAM` : "");
    const parts = [`${Words.some(setup.sequences, "user")} with ${Words.count(setup.context)} tokens${setup.sequences > 1 ? " each" : ""}`, `${setup.cache} cache`];
    if (setup.gpuLayers !== null) parts.push(`-ngl ${setup.gpuLayers}`);
    if (setup.cpuExperts) parts.push(`the experts of ${Words.some(setup.cpuExperts, "layer")} on the CPU`);
    return `${machine} (${Model.serverOf(setup).title}, ${parts.join(", ")})`;
  },
};

const $ = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const fill = (id, ...children) => $(id).replaceChildren(...present(children));

// Children may come in lists, and those that are null, false or empty are left out.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...present(children));
  return element;
}

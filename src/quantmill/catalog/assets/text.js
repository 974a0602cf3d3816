// This file words figures as quantmill/text.py does, and makes elements that hold user text only as text.
const Words = {
  size: (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(2)} GB` : `${(bytes / 1e6).toFixed(1)} MB`),
  memory: (...sizes) => `${sizes.map((bytes) => (bytes / 2 ** 30).toFixed(Math.max(...sizes) >= 10 * 2 ** 30 ? 1 : 2)).join("–")} GiB`,
  count: (number) => number.toLocaleString("en"),
  rate: (tps) => `~${Words.count(Number(tps.toPrecision(2)))}`,
  machine: ({ hardware, engine }) => [...hardware.gpus, `${hardware.cpu} (${hardware.threads} threads)`].join(" + ") + (engine.runtime === "llama.cpp" ? "" : `, in ${engine.runtime}`),
  engine: (engine) => `${engine.runtime} ${engine.version} (${engine.origin}${engine.commit ? `, commit ${engine.commit}` : ""}), ${engine.backend} backend`,
  settings: (settings) => Object.entries(settings).filter(([, value]) => value !== null).map(([key, value]) => `${key}: ${value}`).join(", ") || "defaults",
};

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

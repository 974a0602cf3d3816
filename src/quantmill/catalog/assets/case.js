// This is the top of the page: how the tuned files compare with what could be had anyway, overall and on each text.
const Case = (() => {
  const { button, explained, note, term } = Parts;
  const MOST_PLOTS = 3, WIDEST_RATIO = 16;
  const VERDICTS = { better: "better", worse: "worse", same: "no measurable difference" };

  const verdictWords = ({ interval, verdict }) => (interval ? VERDICTS[verdict] : "not proven");
  const textTerm = (model, name) => ((text) => explained(text.label, text.about))(model.texts.find((text) => text.name === name));

  // Return the files to lead with. A catalog without tuned files leads with those that others made.
  function subjects({ variants }) {
    const compared = variants.filter(({ comparisons, status, rejected }) => comparisons.length && status === "ok" && !rejected);
    const made = (wanted) => compared.filter(({ method, format }) => method === wanted && format === "gguf");
    return (made("tuned").length ? made("tuned") : made("existing")).sort((a, b) => a.bytes - b.bytes);
  }

  const claim = ({ outcome, headline, opponent, ratio, losses }) => make("span", { className: `claim ${outcome}` },
    make("strong", {}, Words.capital(headline)), ` against ${opponent}. Ratio ${ratio.text}.`, outcome === "trade-off" && " The closer file is the larger, so neither wins.",
    losses.length > 0 && make("span", { className: "worse" }, ` Worse on ${losses.join(", ")}.`));

  function saving({ bytes, bytes_saved: saved }) {
    if (saved === null) return null;
    const figure = `${Words.size(Math.abs(saved))} (${Math.round((100 * Math.abs(saved)) / (bytes + saved))}%) ${saved >= 0 ? "smaller" : "larger"}`;
    return make("span", { className: "claim" }, "About ", make("strong", {}, figure), " than the baseline at the same KLD.");
  }

  // Return a file's result against the baseline and against the rival that is nearest in size.
  const claims = (variant) => [claim(variant.comparisons[0]), saving(variant), variant.comparisons.slice(1, 2).map(claim)];

  // Draw each text's ratio with its interval, on a log scale whose middle is 1 and whose ends are at `reach`.
  function plot(model, { opponent, size_ratio: sizeRatio, ratio, by_text: byText, sentence }, reach) {
    const percent = (value) => 50 + 47 * Math.max(-1, Math.min(1, Math.log(value) / reach));
    const row = (name, own, className) => {
      const [low, high] = (own.interval ?? [own.value, own.value]).map(percent);
      const track = make("span", { className: "track", ariaHidden: "true" }, make("i", { style: `left:${low}%;width:${high - low}%` }), make("b", { style: `left:${percent(own.value)}%` }));
      return make("li", { className: `${own.verdict} ${className}` }, make("span", {}, name), track, make("span", { className: "figure" }, own.text, make("small", {}, verdictWords(own))));
    };
    const rows = byText.map(([name, own]) => row(textTerm(model, name), own, ""));
    if (rows.length > 1) rows.unshift(row(explained("All texts", sentence), ratio, "overall"));
    const scale = make("li", { className: "scale", ariaHidden: "true" }, make("span"), make("span", { className: "ends" }, make("span", {}, "← better"), make("span", {}, "worse →")));
    const percentLarger = Math.round(100 * (1 / sizeRatio - 1)), size = percentLarger ? `, which is ${Math.abs(percentLarger)}% ${percentLarger > 0 ? "larger" : "smaller"}` : "";
    return make("div", {}, make("h4", {}, `Against ${opponent}${size}`), make("ul", { className: "ratios" }, rows, scale));
  }

  function plots(model, variant) {
    const shown = variant.comparisons.slice(0, MOST_PLOTS), hidden = variant.comparisons.length - shown.length;
    const values = shown.flatMap(({ ratio, by_text: byText }) => [ratio, ...byText.map(([, own]) => own)]).flatMap((own) => own.interval ?? [own.value]);
    const reach = Math.min(Math.log(WIDEST_RATIO), Math.max(0.1, ...values.map((value) => Math.abs(Math.log(value)))));
    return [
      make("h3", {}, Parts.opener(variant), " on each text, as KLD ratios with 95% ", term("interval", "intervals")),
      make("div", { className: "plots" }, shown.map((each) => plot(model, each, reach))),
      hidden > 0 && note(`Its details have ${Words.some(hidden, "more rival")}.`),
    ];
  }

  function show({ model, compared }, pick) {
    const files = subjects(model), [text] = model.texts;
    $("savings").hidden = !files.length;
    if (!files.length) return;
    const chosen = [compared?.name, pick?.name].map((wanted) => files.find(({ name }) => name === wanted)).find(Boolean) ?? files[(files.length - 1) >> 1];
    fill("case-title", files[0].method === "tuned" ? ["How the ", term("tuned"), ` file${files.length > 1 ? "s compare" : " compares"}`] : "How the files compare");
    fill("saving-list", files.map((variant) => {
      const choose = () => {
        Page.change({ compared: variant.name });
        $("by-text").focus({ preventScroll: true });
        $("by-text").scrollIntoView({ block: "nearest" });
      };
      const more = files.length > 1 && button("By text", choose, { ariaPressed: String(variant === chosen), ariaLabel: `${variant.name} by text` });
      return make("li", {}, make("span", { className: "heading" }, make("span", {}, Parts.opener(variant), make("small", {}, ` ${Words.size(variant.bytes)}`)), more), claims(variant));
    }));
    fill("by-text", plots(model, chosen));
    const what = text.name === DATA.overall ? `Measured on ${text.amount} of ${text.count} texts that calibration did not see. The overall ratio is their geometric mean.` : `Measured on “${text.name}”: ${text.about}`;
    fill("case-note", what, " A lower ", term("kld", "KLD"), " is closer to the original. Each file is set against the ", term("baseline"), " at its size, or else the nearest file of it.");
  }

  return { claims, show, textTerm, verdictWords };
})();

// This is the form at the top. Its fields are kept and not made anew, so that the focus and the caret stay put.
const Choices = (() => {
  // The files of one model and the offloading that suited it mean nothing for another, or under another runtime.
  const forModel = (model) => ({ model, variant: null, compared: null, text: null, gpu_layers: null, cpu_experts: null });
  const forEngine = (engine) => ({ engine, cache: null, gpu_layers: null, cpu_experts: null });

  function setOptions(select, pairs) {
    if (select.dataset.options === JSON.stringify(pairs)) return;
    select.dataset.options = JSON.stringify(pairs);
    select.replaceChildren(...pairs.map(([value, label = value]) => new Option(label, value)));
  }

  function setField(id, value, errors, shown = true) {
    const field = $(id), box = field.closest(".field"), error = box.querySelector(".error");
    if (field.value !== (value ?? "")) field.value = value ?? "";
    box.hidden = !shown;
    error.id = `${id}-error`;
    error.textContent = errors[id] ?? "";
    field.ariaInvalid = String(id in errors);
    field.setAttribute("aria-describedby", error.id);
  }

  function newRow(index) {
    const row = $("device-row").content.firstElementChild.cloneNode(true);
    row.querySelectorAll("[id]").forEach((field) => (field.id += `-${index}`));
    row.querySelectorAll("label").forEach((label) => (label.htmlFor += `-${index}`));
    const [gpu, kind] = row.querySelectorAll("select"), kinds = Object.entries(State.KINDS);
    for (const [backend, label] of kinds) {
      const names = new Set(DATA.devices.filter((device) => device.backend === backend).map((device) => State.family(device.model)));
      gpu.append(make("optgroup", { label }, [...names].map((name) => new Option(name))));
    }
    gpu.append(new Option("Another device…", State.CUSTOM));
    setOptions(kind, kinds);
    row.querySelector(".remove").onclick = () => {
      Page.change({ rows: Page.view.values.rows.filter((_, other) => other !== index) });
      $("gpu-0").focus();
    };
    return row;
  }

  function show({ model, server, values, rows, errors, hasHost, hasExperts }) {
    setOptions($("model"), DATA.models.map(({ name }) => [name]));
    setOptions($("engine"), DATA.servers.map(({ name, title }) => [name, title]));
    setOptions($("cache"), server.caches.map(([kind, bits]) => [kind, `${kind} (${bits} bits)`]));
    const shown = { model: DATA.models.length > 1, ram: hasHost, ram_bandwidth: hasHost, min_speed: hasHost, gpu_layers: hasHost, cpu_experts: hasExperts };
    for (const id of ["engine", "context", "sequences", "cache", ...Object.keys(shown)]) setField(id, values[id], errors, shown[id]);
    fill("purpose", server.purpose);
    $("offload").hidden = !hasHost;
    $("offload").open ||= Boolean(values.gpu_layers || values.cpu_experts || values.min_speed);
    $("gpu_layers").placeholder = values.ram ? "as many as fit" : "all";
    $("cpu_experts").placeholder = values.ram ? "as few as need be" : "0";

    const list = $("devices");
    while (list.children.length > rows.length) list.lastChild.remove();
    while (list.children.length < rows.length) list.append(newRow(list.children.length));
    values.rows.forEach((row, index) => {
      const custom = row.gpu === State.CUSTOM, own = { ...row, kind: rows[index].backend };
      const fields = { gpu: true, memory: true, count: !rows[index].unified, name: custom, kind: custom, bandwidth: custom, tflops: custom };
      Object.entries(fields).forEach(([key, isShown]) => setField(`${key}-${index}`, own[key], errors, isShown));
      list.children[index].querySelector(".remove").hidden = rows.length === 1;
    });
    $("add-device").hidden = rows[0].unified || rows.length >= 16;
  }

  // Return the changes that a new value in a field makes.
  function changesOf({ id, value }, { values, rows }) {
    const [key, index] = id.split("-");
    if (index === undefined) return key === "model" ? forModel(value) : key === "engine" ? forEngine(value) : { [key]: value };
    const { memory, count } = values.rows[index], { backend, bandwidth_gbs: bandwidth } = rows[index];
    let row = { ...values.rows[index], [key]: value };
    if (key === "gpu" && value === State.CUSTOM) row = { gpu: value, memory, count, kind: backend, bandwidth: String(bandwidth) };
    else if (key === "gpu") row = { gpu: value, memory: String(State.versions(value)[0].memory_gib), count };
    return { rows: values.rows.with(index, row) };
  }

  return { changesOf, forEngine, forModel, setOptions, show };
})();

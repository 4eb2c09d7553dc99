// A leaf's heatmap: two of its axes, zoomed and panned, at one place along each of the others.

const CELL_ASPECT = 2.6; // Zoomed in, cells are wider than tall, to hold their numbers.
const WIDEST_CELL = 130;
const PIXELS_PER_BIN = 2;

class Heatmap {
  constructor(app) {
    this.app = app;
    this.pooling = "extreme";
    this.load = coalesced(() => this.fetch(), (error) => this.showProblem(error.message));
    this.canvas = h("canvas.canvas", {
      tabindex: 0,
      role: "img",
      "aria-label": "Heatmap. Plus and minus zoom, the arrows pan, 0 shows all.",
      onkeydown: (event) => this.key(event),
      onpointerdown: (event) => this.grab(event),
      onpointermove: (event) => this.point(event),
      onpointerup: () => (this.drag = null),
      onpointercancel: () => (this.drag = null),
      onpointerleave: () => ((this.pointer = null), this.describe()),
      ondblclick: (event) => this.zoom(event.shiftKey ? 4 : 1 / 4, this.fraction(event)),
    });
    this.canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.parts = Object.fromEntries(["tools", "sliders", "rows", "columns", "colourbar", "readout", "legend"].map((name) => [name, h(`div.${name}`)]));
    const { tools, sliders, rows, columns, colourbar, readout, legend } = this.parts;
    this.element = h("div.heatmap", {}, tools, sliders, h("div.frame", {}, columns, rows, this.canvas, colourbar), h("div.caption", {}, readout, legend));
    this.resizes = new ResizeObserver(() => this.shape && this.canvas.clientWidth && this.place());
    this.resizes.observe(this.canvas);
  }

  /** `sides` each have a value, a label and a shape. The view stays if only the values are new. */
  show(path, sides) {
    const names = (of) => String(of?.map(([name]) => name));
    if (names(sides) !== names(this.sides)) this.side = sides[0][0];
    const [, , shape] = sides.find(([name]) => name === this.side);
    const same = path === this.path && String(shape) === String(this.shape);
    Object.assign(this, { path, shape, sides });
    if (!same) {
      // The two longest axes, the later ones among equals, say the most about a convolution kernel.
      const longest = shape.map((_, axis) => axis).sort((a, b) => shape[b] - shape[a] || b - a);
      this.axes = shape.length === 1 ? [null, 0] : longest.slice(0, 2).sort((a, b) => a - b);
      this.index = shape.map(() => 0);
      this.reset();
    }
    this.paintTools();
    this.place();
  }

  reset() {
    [this.tile, this.density, this.centre] = [null, Infinity, this.extent.map((n) => n / 2)];
  }

  get extent() {
    return this.axes.map((axis) => (axis === null ? 1 : this.shape[axis]));
  }

  /** The canvas in cell heights. Times `density`, it is the number of rows and columns in view. */
  get room() {
    return [this.canvas.clientHeight || 200, (this.canvas.clientWidth || 400) / CELL_ASPECT];
  }

  get fitting() {
    return Math.max(...this.extent.map((n, i) => n / this.room[i]));
  }

  sizes() {
    return this.extent.map((n, i) => clamp(Math.round(this.density * this.room[i]), 1, n));
  }

  place() {
    const size = this.sizes();
    this.centre = this.centre.map((at, i) => clamp(at, size[i] / 2, this.extent[i] - size[i] / 2));
    this.view = { size, start: this.centre.map((at, i) => Math.round(at - size[i] / 2)) };
    this.element.setAttribute("aria-busy", "true");
    this.paint();
    this.load();
  }

  /** Zoom so that the point at `anchor`, a fraction of the canvas, stays where it is. */
  zoom(factor, anchor = [0.5, 0.5]) {
    const before = this.sizes();
    const density = Math.max(Math.min(this.density, this.fitting) * factor, CELL_ASPECT / WIDEST_CELL);
    this.density = density >= this.fitting ? Infinity : density;
    this.centre = this.sizes().map((size, i) => this.centre[i] + (anchor[i] - 0.5) * (before[i] - size));
    this.place();
  }

  pan(by) {
    this.centre = this.centre.map((at, i) => at + by[i]);
    this.place();
  }

  async fetch() {
    const { path, side, view, shape, axes } = this;
    const request = { path, side, axes, index: this.index, ...view, pooling: this.pooling };
    request.bins = [this.canvas.clientHeight, this.canvas.clientWidth].map((px) => Math.max(1, Math.floor(px / PIXELS_PER_BIN)));
    if (!this.canvas.clientWidth) return;
    const tile = await this.app.kernel.ask("tile", request);
    if (path !== this.path || String([shape, axes]) !== String([this.shape, this.axes])) return;
    const [data] = tile.buffers;
    const aligned = data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength);
    this.tile = { ...tile, values: new (tile.itemsize === 4 ? Float32Array : Float64Array)(aligned) };
    this.element.setAttribute("aria-busy", view !== this.view);
    this.recolour();
  }

  async locate() {
    const { path, side } = this;
    const { index } = await this.app.kernel.ask("locate", { path, side });
    if (path !== this.path) return;
    this.index = index;
    this.centre = this.axes.map((axis) => (axis === null ? 0 : index[axis]) + 0.5);
    this.density = Math.min(this.fitting, CELL_ASPECT / 72);
    this.app.say(`Found at [${index.join(", ")}].`);
    this.paintTools();
    this.place();
  }

  recolour() {
    if (!this.tile) return;
    const colours = colouring(this.tile, this.app.dark);
    const { found, rings } = tileMarks(this.tile, colours);
    this.drawing = { colours, rings, image: tileImage(this.tile, colours) };
    const { low, high } = this.tile;
    put(this.parts.colourbar, h("span.ramp", { style: { background: colours.gradient } }), h("span.ends", {}, [high, low / 2 + high / 2, low].map((v) => h("span", {}, number(v)))));
    const key = (kind, text, style) => found[kind].length > 0 && h("span", {}, h(`i.swatch.${kind}-key`, { style }), text);
    put(this.parts.legend, key("nan", "NaN", { background: rgb(colours.palette.nan) }), key("inf", "Inf", { background: rgb(colours.palette.inf) }), key("far", "off the scale"));
    this.paint();
  }

  paint() {
    const { start, size } = this.view;
    const ends = (i) => this.axes[i] !== null && [start[i], start[i] + size[i] - 1].map((n) => h("span", {}, String(n)));
    put(this.parts.rows, ends(0));
    put(this.parts.columns, ends(1));
    this.element.classList.toggle("pt-strip", this.extent[0] === 1);
    if (this.tile) paintTile(this.canvas, this.tile, this.view, this.drawing);
    else this.canvas.width = 0;
    this.describe();
  }

  showProblem(message) {
    this.tile = null;
    this.paint();
    this.element.setAttribute("aria-busy", "false");
    put(this.parts.readout, h("span.problem", { title: message }, message));
  }

  paintTools() {
    put(
      this.parts.tools,
      this.sides.length > 1 && choice("Values shown", this.sides, this.side, (side) => ((this.side = side), this.show(this.path, this.sides))),
      menu("What a cell shows of the values it covers", [["extreme", "Extremes"], ["mean", "Means"]], this.pooling, (pooling) => ((this.pooling = pooling), this.place())),
      this.shape.length > 2 && ["Rows", "Columns"].map((name, i) =>
        menu(name, this.shape.map((_, axis) => [axis, `${name}: axis ${axis}`]), this.axes[i], (axis) => this.turn(i, axis))),
      h("span.spring"),
      button("Find worst", () => this.locate().catch(this.app.fail), { title: "Go to the first NaN, else the first Inf, else the largest magnitude" }),
      iconButton("minus", "Zoom out", () => this.zoom(2)),
      iconButton("plus", "Zoom in", () => this.zoom(1 / 2)),
      iconButton("fit", "Show all", () => this.zoom(Infinity)),
    );
    put(this.parts.sliders, this.shape.map((length, axis) => !this.axes.includes(axis) && length > 1 && this.slider(axis, length)));
  }

  slider(axis, length) {
    const shown = h("output", {}, String(this.index[axis]));
    const oninput = ({ target }) => {
      this.index = this.index.with(axis, Number(target.value));
      put(shown, target.value);
      this.place();
    };
    return h("label", {}, `axis ${axis}`, h("input", { type: "range", "aria-label": `Axis ${axis}`, min: 0, max: length - 1, value: this.index[axis], oninput }), shown);
  }

  turn(which, axis) {
    this.axes = this.axes[1 - which] === axis ? this.axes.toReversed() : this.axes.with(which, axis);
    this.reset();
    this.paintTools();
    this.place();
  }

  /** Say what lies under the pointer or, with none, what a cell stands for. */
  describe() {
    const { tile, view, pointer: at } = this;
    if (!tile) return put(this.parts.readout);
    const exact = tile.step.every((n) => n === 1);
    const cell = at?.map((f, i) => Math.floor((view.start[i] + f * view.size[i] - tile.start[i]) / tile.step[i]));
    if (!cell || cell.some((n, i) => n < 0 || n >= tile.shape[i])) {
      const block = this.axes[0] === null ? `${whole(tile.step[1])} values` : `${tile.step.join(" × ")} block`;
      const pooled = `${this.pooling === "mean" ? "Mean" : "Most extreme"} of each ${block}`;
      return put(this.parts.readout, h("span.faint", {}, (exact ? "One cell per value" : pooled) + (tile.magnitudes ? ", as magnitudes" : "")));
    }
    const place = this.index.map((fixed, axis) => {
      const i = this.axes.indexOf(axis);
      if (i < 0) return fixed;
      const from = tile.start[i] + cell[i] * tile.step[i];
      return tile.step[i] === 1 ? from : `${from}:${Math.min(from + tile.step[i], tile.start[i] + tile.size[i])}`;
    });
    const i = cell[0] * tile.shape[1] + cell[1];
    put(this.parts.readout, `[${place.join(", ")}] ${tile.texts ? "=" : "≈"} `, h("b", {}, tile.texts?.[i] ?? number(tile.values[i], 5)));
  }

  fraction(event) {
    const box = this.canvas.getBoundingClientRect();
    return [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
  }

  grab(event) {
    if (event.button !== 0) return;
    this.drag = this.fraction(event);
    this.canvas.setPointerCapture(event.pointerId);
  }

  point(event) {
    const at = (this.pointer = this.fraction(event));
    if (!this.drag) return this.describe();
    const by = at.map((f, i) => (this.drag[i] - f) * this.view.size[i]);
    this.drag = at;
    this.pan(by);
  }

  wheel(event) {
    // Someone scrolling through the notebook must not get caught here.
    if (!event.ctrlKey && !this.canvas.matches(":focus")) return;
    event.preventDefault();
    this.zoom(2 ** clamp(event.deltaY / (event.deltaMode ? 5 : 150), -1, 1), this.fraction(event));
  }

  key(event) {
    const step = (rows, columns) => () => this.pan([rows, columns].map((sign, i) => sign * Math.ceil(this.view.size[i] / 5)));
    const command = {
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
      0: () => this.zoom(Infinity),
      ArrowUp: step(-1, 0),
      ArrowDown: step(1, 0),
      ArrowLeft: step(0, -1),
      ArrowRight: step(0, 1),
    }[event.key];
    if (!command || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    command();
  }

  close() {
    this.resizes.disconnect();
  }
}

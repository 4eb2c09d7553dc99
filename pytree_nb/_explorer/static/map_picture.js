// @ts-check
// Drawing a run's map, with its labels, its steps and its colour bar.

/** @import { MapCells } from "./map_cells.js" */
/** @import { Band, MapRows } from "./map_rows.js" */
/** @import { Pair, Region } from "./viewport.js" */

import { h, penOf, put } from "./dom.js";
import { whole } from "./format.js";
import { BROKEN, VALUES, ZERO } from "./map_cells.js";
import { figureText, mapColours } from "./map_figures.js";
import { rgb } from "./paint.js";

/** @typedef {{ step: number | null, path: string | null }} Mark */

const TALLEST_ROW = 22;
const TICK = 90; // pixels between the labels of steps

/** @param {Region} region */
export function areaOf({ size }) {
  return size[0] * size[1];
}

export class MapPicture {
  labels = h("div.map-labels");
  ticks = h("div.map-ticks");
  colourbar = h("div.colourbar");
  legend = h("div.legend");
  /** @type {{ image: HTMLCanvasElement, region: Region }[]} The widest so far, and above it the last. */
  layers = [];
  signature = "";
  /** @type {ReturnType<MapCells["pool"]> | null} */
  pooled = null;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {(band: Band) => void} onLabel
   */
  constructor(canvas, onLabel) {
    this.canvas = canvas;
    this.onLabel = onLabel;
    this.element = h("div.map-frame", {}, this.labels, canvas, this.colourbar, this.ticks);
  }

  /**
   * @param {MapCells} cells
   * @param {MapRows} rows
   * @param {boolean} dark
   */
  recolour(cells, rows, dark) {
    [this.layers, this.signature] = [[], ""];
    const span = cells.span(rows.order);
    this.colours = mapColours(cells.figure, span, dark);
    const background = `linear-gradient(to top, ${this.colours.stops.map(rgb).join(", ")})`;
    const ends = [span.high, span.low / 2 + span.high / 2, span.low].map((x) => figureText(cells.figure, x));
    put(
      this.colourbar,
      h("span.ramp", { style: { background } }),
      h(
        "span.ends",
        {},
        [...new Set(ends)].map((text) => h("span", {}, text)),
      ),
    );
    this.element.style.setProperty("--pt-tallest", `${Math.max(rows.order.length * TALLEST_ROW, 66)}px`);
  }

  /**
   * Make the image of a region, unless the last one is of it.
   * @param {MapCells} cells
   * @param {MapRows} rows
   * @param {Region} region
   */
  pool(cells, rows, region) {
    const { canvas, colours } = this;
    const [height, width] = [
      Math.min(region.size[0], canvas.clientHeight),
      Math.min(region.size[1], canvas.clientWidth),
    ];
    const signature = JSON.stringify([region, height, width]);
    if (!colours || !width || !height || signature === this.signature) return;
    [this.signature, this.pooled] = [signature, cells.pool(rows.order, region, height, width)];
    const [{ bits }, pixels, image] = [this.pooled, new Uint32Array(height * width), h("canvas", { height, width })];
    for (let i = 0; i < bits.length; i++) pixels[i] = colours.pixel(bits[i]);
    penOf(image).putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
    const [widest] = this.layers;
    this.layers = [...(widest && areaOf(widest.region) > areaOf(region) ? [widest] : []), { image, region }];
    /** @type {(code: number, text: string, colour: number[]) => HTMLElement | false} */
    const key = (code, text, colour) =>
      cells.figure !== "nonfinite" &&
      bits.includes(code) &&
      h("span", {}, h("i.swatch", { style: { background: rgb(colour) } }), text);
    put(this.legend, key(BROKEN, "NaN or Inf", colours.broken), key(ZERO, "zero", colours.zero));
  }

  /**
   * Draw the images as they lie in `region`, which they do not match while it moves.
   * @param {MapCells} cells
   * @param {MapRows} rows
   * @param {Region} region
   * @param {{ trouble: Mark | null, open: Mark }} marks
   */
  paint(cells, rows, region, marks) {
    const { canvas, colours } = this;
    const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, window.devicePixelRatio || 1];
    if (!colours || !width || !height) return;
    [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
    const pen = penOf(canvas);
    pen.scale(ratio, ratio);
    pen.imageSmoothingEnabled = false;
    /** @type {Pair} */
    const per = [height / region.size[0], width / region.size[1]];
    for (const { image, region: own } of this.layers) {
      const [top, left] = per.map((pixels, i) => (own.start[i] - region.start[i]) * pixels);
      const [tall, wide] = per.map((pixels, i) => own.size[i] * pixels);
      pen.clearRect(left, top, wide, tall);
      pen.drawImage(image, left, top, wide, tall);
    }
    const bands = rows.bands(region.start[0], region.size[0], per[0]);
    pen.fillStyle = colours.palette.halo;
    for (const { start } of bands.slice(1)) pen.fillRect(0, Math.round((start - region.start[0]) * per[0]), width, 1);
    /** @type {(mark: Mark, colour: string, dashes: number[]) => void} */
    const mark = ({ step, path }, colour, dashes) => {
      const [row, column] = [rows.paths.indexOf(path ?? "\0"), cells.steps.findIndex((x) => x >= (step ?? Infinity))];
      if (column < 0) return;
      const [y, x] = [row, column].map((at, i) => (at + 0.5 - region.start[i]) * per[i]);
      [pen.lineWidth, pen.strokeStyle] = [1, colour];
      pen.setLineDash(dashes);
      pen.stroke(new Path2D(`M${Math.floor(x) + 0.5} 0V${height}`));
      pen.setLineDash([]);
      for ([pen.lineWidth, pen.strokeStyle] of row < 0 ? [] : ringOf(colours.palette.halo, colour))
        pen.stroke(new Path2D(`M${x - 7} ${y}a7 7 0 0 0 14 0a7 7 0 0 0 -14 0`));
    };
    mark(marks.open, colours.palette.ring, []);
    if (marks.trouble) mark(marks.trouble, rgb(colours.palette.nan), [4, 3]);
    this.label(bands, rows.prefix, cells.steps, region, per);
  }

  /**
   * @param {Band[]} bands
   * @param {string} prefix
   * @param {number[]} steps
   * @param {Region} region
   * @param {Pair} per The pixels of a row, and of a step.
   */
  label(bands, prefix, steps, { start: [top, left], size }, per) {
    put(
      this.labels,
      bands.map((band) => {
        const style = { top: `${(band.start - top) * per[0]}px`, height: `${(band.stop - band.start) * per[0]}px` };
        const attributes = { style, title: band.name, onmousedown: () => this.onLabel(band) };
        return (
          band.name &&
          h("div.map-label", attributes, h("span", {}, h("bdi", {}, band.name.slice(prefix.length) || band.name)))
        );
      }),
    );
    const fewest = TICK / per[1];
    const by = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(fewest))).find((n) => n >= fewest) ?? 1;
    const places = [...steps.keys()].slice(left, left + size[1]).filter((i) => by <= 1 || (i + 1) % by === 0);
    put(
      this.ticks,
      places.map((i) => h("span", { style: { left: `${(i + 0.5 - left) * per[1]}px` } }, whole(steps[i]))),
    );
  }

  /**
   * The row and column of the cell that a point of the canvas shows, and its logarithm.
   * @param {Pair} at As a fraction of the canvas.
   * @param {number} rows
   */
  cellAt([down, across], rows) {
    if (!this.pooled || !(Math.min(down, across) >= 0 && Math.max(down, across) < 1)) return null;
    const { bits, places, width, height } = this.pooled;
    const i = Math.floor(down * height) * width + Math.floor(across * width);
    return places[i] < 0
      ? null
      : { row: places[i] % rows, column: Math.floor(places[i] / rows), value: VALUES[bits[i]] };
  }
}

/**
 * @param {string} halo
 * @param {string} colour
 * @returns {[number, string][]}
 */
function ringOf(halo, colour) {
  return [
    [5, halo],
    [2, colour],
  ];
}

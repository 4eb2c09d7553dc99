// @ts-check
// Colours for values, and drawing a tile of them on a canvas.

/** @import { Tile } from "./messages.js" */
/** @import { Region } from "./viewport.js" */

import { h, penOf } from "./dom.js";
import { clamp, number } from "./format.js";

/** @typedef {Tile & { values: Float32Array | Float64Array }} Cells */
/** @typedef {ReturnType<typeof colouring>} Colours */
/** @typedef {{ tile: Cells, colours: Colours, image: HTMLCanvasElement, rings: { cell: number, colour: string }[] }} Drawing */

// biome-ignore format: a row for each scale of colours
const PALETTES = {
  light: {
    signed: [[24, 68, 148], [98, 156, 214], [246, 246, 244], [238, 150, 92], [168, 44, 24]],
    plain: [[246, 246, 244], [160, 200, 226], [72, 132, 200], [24, 52, 124]],
    nan: [222, 0, 170], inf: [122, 31, 255], ring: "#111", halo: "#fff",
  },
  dark: {
    signed: [[150, 208, 255], [44, 112, 196], [22, 24, 30], [196, 92, 40], [255, 204, 140]],
    plain: [[22, 24, 30], [30, 72, 140], [72, 148, 220], [204, 236, 255]],
    nan: [255, 64, 210], inf: [160, 100, 255], ring: "#fff", halo: "#111",
  },
};
const MOST_RINGS = 60; // More NaNs or infinities than this show by their colour alone.
const FARTHEST = 8; // Of the values off the scale, this many are circled.

/**
 * A tile with its buffer read as numbers.
 * @param {Tile} tile
 * @returns {Cells}
 */
export function cellsOf(tile) {
  const { buffer, byteOffset, byteLength } = tile.buffer;
  const aligned = new Uint8Array(buffer, byteOffset, byteLength).slice().buffer;
  return { ...tile, values: tile.itemsize === 4 ? new Float32Array(aligned) : new Float64Array(aligned) };
}

/** @param {number[]} colour */
export function rgb(colour) {
  return `rgb(${colour.join(" ")})`;
}

/** @param {ArrayLike<number>} colour From 0 to 255, as the eye sees it. */
export function brightness(colour) {
  return 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2];
}

/** @param {number[]} colour Of the ground on which text is to be read. */
export function inkOn(colour) {
  return brightness(colour) < 140 ? "#fff" : "#111";
}

/**
 * The colours of a tile. A range on both sides of zero is symmetric, with zero neutral.
 * @param {{ low: number, high: number }} tile
 * @param {boolean} dark
 */
export function colouring({ low, high }, dark) {
  const palette = PALETTES[dark ? "dark" : "light"];
  const stops =
    low < 0 && high > 0 ? palette.signed : high <= 0 && low < 0 ? palette.plain.toReversed() : palette.plain;
  const table = Array.from({ length: 257 }, (_, i) => {
    const at = (i / 256) * (stops.length - 1);
    const stop = Math.min(Math.floor(at), stops.length - 2);
    return stops[stop].map((from, c) => Math.round(from + (stops[stop + 1][c] - from) * (at - stop)));
  });
  const span = high / 2 - low / 2; // halved, so that the largest floats do not overflow
  /** @param {number} v */
  const of = (v) => {
    if (Number.isNaN(v)) return palette.nan;
    if (!Number.isFinite(v)) return palette.inf;
    return table[span ? clamp(Math.round(((v / 2 - low / 2) / span) * 256), 0, 256) : v ? 256 : 0];
  };
  return { of, palette, gradient: `linear-gradient(to top, ${stops.map(rgb).join(", ")})` };
}

/**
 * @param {Cells} tile
 * @param {Colours} colours
 */
export function tileImage(tile, colours) {
  const [rows, columns] = tile.shape;
  const image = new ImageData(columns, rows);
  tile.values.forEach((value, i) => {
    image.data.set(colours.of(value), 4 * i);
    image.data[4 * i + 3] = 255;
  });
  const canvas = h("canvas", { width: columns, height: rows });
  penOf(canvas).putImageData(image, 0, 0);
  return canvas;
}

/**
 * The cells to circle, lest one pixel among thousands go unseen: NaN, Inf, and values off the scale.
 * @param {Cells} tile
 * @param {Colours} colours
 */
export function tileMarks(tile, { palette }) {
  /** @type {Record<"nan" | "inf" | "far", number[]>} */
  const found = { nan: [], inf: [], far: [] };
  tile.values.forEach((v, i) => {
    if (Number.isNaN(v)) found.nan.push(i);
    else if (!Number.isFinite(v)) found.inf.push(i);
    else if (v < tile.low || v > tile.high) found.far.push(i);
  });
  /** @param {number} i */
  const beyond = (i) => Math.max(tile.values[i] - tile.high, tile.low - tile.values[i]);
  found.far = found.far.sort((a, b) => beyond(b) - beyond(a)).slice(0, FARTHEST);
  /** @type {(cells: number[], colour: string) => Drawing["rings"]} */
  const circled = (cells, colour) => (cells.length <= MOST_RINGS ? cells.map((cell) => ({ cell, colour })) : []);
  const rings = [
    circled(found.far, palette.ring),
    circled(found.inf, rgb(palette.inf)),
    circled(found.nan, rgb(palette.nan)),
  ];
  return { found, rings: rings.flat() };
}

/**
 * Draw a tile as it lies in `region`, which it may not match yet while the next one is on its way.
 * @param {HTMLCanvasElement} canvas
 * @param {Region} region
 * @param {Drawing} drawing
 */
export function paintTile(canvas, region, { tile, colours, image, rings }) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const ratio = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  const pen = penOf(canvas);
  pen.scale(ratio, ratio);
  pen.imageSmoothingEnabled = false;
  const [perRow, perColumn] = [height / region.size[0], width / region.size[1]];
  const [top, left] = [(tile.start[0] - region.start[0]) * perRow, (tile.start[1] - region.start[1]) * perColumn];
  const [tall, wide] = [tile.step[0] * perRow, tile.step[1] * perColumn];
  const columns = tile.shape[1];
  pen.drawImage(image, left, top, wide * columns, tall * tile.shape[0]);
  /** @type {(i: number) => [number, number]} */
  const centre = (i) => [left + ((i % columns) + 0.5) * wide, top + (Math.floor(i / columns) + 0.5) * tall];
  const { texts } = tile;
  if (texts && wide >= 40 && tall >= 12) {
    pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    [pen.textAlign, pen.textBaseline] = ["center", "middle"];
    // All cells get the same precision: the most that fits in each of them.
    /** @type {((i: number) => string)[]} */
    const forms = [
      (i) => texts[i],
      ...[5, 4, 3, 2].map((digits) => (/** @type {number} */ i) => number(tile.values[i], digits)),
    ];
    const form = forms.find((text) => texts.every((_, i) => pen.measureText(text(i)).width <= wide - 6));
    if (form)
      texts.forEach((_, i) => {
        pen.fillStyle = inkOn(colours.of(tile.values[i]));
        pen.fillText(form(i), ...centre(i));
      });
  } else if (Math.min(wide, tall) < 10) {
    for (const { cell, colour } of rings) {
      pen.beginPath();
      pen.arc(...centre(cell), 7, 0, 2 * Math.PI);
      [pen.lineWidth, pen.strokeStyle] = [5, colours.palette.halo];
      pen.stroke();
      [pen.lineWidth, pen.strokeStyle] = [2, colour];
      pen.stroke();
    }
  }
}

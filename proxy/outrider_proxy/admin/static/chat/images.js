// The images of a message: reading them from files, and showing them small.

import { html, useEffect, useRef } from "../lib/view.js";

const LARGEST_FILE_MIB = 50;
// Every turn sends all images again, so a larger file is sent as a smaller JPEG.
const LARGEST_UNCHANGED_BYTES = 256 * 1024;
const LONGEST_SIDE = 1600;
const THUMBNAIL_SIDE = 256;

/** Gives `{ name, url }`, with a data URL. */
export async function readImage(file) {
  const { name, size } = file;
  if (size > LARGEST_FILE_MIB * 2 ** 20) throw new Error(`${name} is over ${LARGEST_FILE_MIB} MiB. Choose a smaller image.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${name} is not an image that this browser reads. Choose a PNG, JPEG or WebP file.`);
  });
  const isSmall = size <= LARGEST_UNCHANGED_BYTES && file.type.startsWith("image/");
  const canvas = draw(bitmap, document.createElement("canvas"), LONGEST_SIDE);
  return { name, url: isSmall ? await dataUrl(file) : canvas.toDataURL("image/jpeg", 0.9) };
}

/** A canvas, because the page's policy lets an `img` show only the page's own files. */
export function Thumbnail({ name, url }) {
  const canvas = useRef(null);
  useEffect(() => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (each) => each.charCodeAt(0));
    const element = canvas.current;
    createImageBitmap(new Blob([bytes])).then((bitmap) => draw(bitmap, element, THUMBNAIL_SIDE));
  }, [url]);
  return html`<canvas ref=${canvas} class="thumbnail" role="img" aria-label=${name} />`;
}

/** Draws it on white, with no side over `longest`, and frees it. */
function draw(bitmap, canvas, longest) {
  const scale = Math.min(1, longest / Math.max(bitmap.width, bitmap.height));
  canvas.width = Math.max(1, Math.round(scale * bitmap.width));
  canvas.height = Math.max(1, Math.round(scale * bitmap.height));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

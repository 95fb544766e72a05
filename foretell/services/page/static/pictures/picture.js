// Files and frames, as the data URLs that the server takes.

const SERVER_READS = /^image\/(jpeg|png|webp|gif|bmp|tiff|avif|hei[cf])$/;
const ONLY_SERVER_READS = /^(II[*+]\0|MM\0[*+]|.{4}ftyp(hei|hev|m[is]f1|avi))/s; // the first bytes of TIFF, HEIC and AVIF
const MOST_BYTES = 23 << 20; // As Base64, this fits the server's 32 MiB.
const UNSCALED = { bytes: 8 << 20, pixels: 25e6 }; // Each question sends the picture again.
const LONGEST_SIDE = 2048;

export function draw(source, width, height) {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(source, 0, 0, width, height);
  return { canvas, pixels: context.getImageData(0, 0, width, height).data };
}

export function snapshot(source, width, height) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const { canvas, pixels } = draw(source, Math.ceil(width * scale), Math.ceil(height * scale));
  // PNG keeps transparency, for which the server picks a background that hides nothing.
  for (let alpha = 3; alpha < pixels.length; alpha += 4) {
    if (pixels[alpha] < 255) return canvas.toDataURL("image/png");
  }
  return canvas.toDataURL("image/jpeg", 0.95);
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

// A file goes as it is, so that its answer is that of any other client, unless it is very large or only the
// browser can read it. `visible` is whether the browser can show it.
export async function readPicture(file) {
  const { name, size, type } = file;
  const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
  const visible = await image.decode().then(() => true, () => false);
  URL.revokeObjectURL(image.src);
  if (visible) {
    const [width, height] = [image.naturalWidth || LONGEST_SIDE, image.naturalHeight || LONGEST_SIDE]; // An SVG may have none.
    const asItIs = SERVER_READS.test(type) && size <= UNSCALED.bytes && width * height <= UNSCALED.pixels;
    return { name, visible, url: asItIs ? await dataUrl(file) : snapshot(image, width, height) };
  }
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  if (!ONLY_SERVER_READS.test(head)) throw new Error(`The file ${name} is not a picture, or it is damaged.`);
  if (size > MOST_BYTES) throw new Error(`The file ${name} is over ${MOST_BYTES >> 20} MB. Save it as a JPEG.`);
  return { name, visible, url: await dataUrl(file) };
}

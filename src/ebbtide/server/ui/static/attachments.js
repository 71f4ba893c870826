// The images that will go with the next message: picked, pasted or dropped.

import { button, byId, element, say } from "./dom.js";

// Every turn sends all the earlier images again, so a large one is scaled down first.
const MOST_UNCHANGED_BYTES = 1 << 20;
const LONGEST_SIDE = 2048;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];

let urls = [];
let isOffered = false;

export const attachedImages = () => urls;

export function setAttachedImages(given) {
  urls = given;
  const items = urls.map((url, index) => {
    const remove = () => setAttachedImages(urls.filter((_, other) => other !== index));
    const image = element("img", { src: url, alt: `Image ${index + 1}` });
    return element("li", {}, image, button("×", remove, { ariaLabel: `Remove ${image.alt}` }));
  });
  byId("attachments").replaceChildren(...items);
}

export function offerImages(modelTakesThem) {
  isOffered = modelTakesThem;
  byId("attach").hidden = !isOffered;
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MOST_UNCHANGED_BYTES && SENT_AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const width = Math.ceil(bitmap.width * scale);
  const height = Math.ceil(bitmap.height * scale);
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  pen.fillStyle = "white"; // behind what is transparent
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(files) {
  say(byId("notice"), isOffered ? "" : "This model does not take images.");
  for (const file of isOffered ? files : []) {
    try {
      const url = await dataUrlOf(file);
      setAttachedImages([...urls, url]);
    } catch {
      say(byId("notice"), `${file.name} is not an image that this browser can read.`);
    }
  }
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
byId("prompt").onpaste = (event) => {
  // Text from a word processor comes with a picture of itself.
  if (event.clipboardData.files.length && !event.clipboardData.getData("text/plain")) {
    event.preventDefault();
    attach([...event.clipboardData.files]);
  }
};
byId("talk").ondragover = (event) => event.preventDefault();
byId("talk").ondrop = (event) => {
  if (event.dataTransfer.files.length) {
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  }
};

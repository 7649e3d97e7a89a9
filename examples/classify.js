// Prints an image's class: node classify.js model.onnx photo.jpg
import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-node";
import sharp from "sharp";
import { createClassifier } from "./classifier.js";

const [modelPath, imagePath] = process.argv.slice(2);
const classify = await createClassifier(ort, await readFile(modelPath));
const image = sharp(imagePath).autoOrient().removeAlpha().toColourspace("srgb").raw();
const { data, info } = await image.toBuffer({ resolveWithObject: true });
console.log(await classify(new Uint8Array(data), info.height, info.width));

// Shared by the Node and browser examples. `ort` is onnxruntime-node or onnxruntime-web.

/** Returns a function from RGB pixels to the name of their class. `file` is a Uint8Array. */
export async function createClassifier(ort, file) {
  const session = await ort.InferenceSession.create(file);
  const { labels, classes } = readMetadata(file);
  return async (pixels, height, width) => {
    const input = new ort.Tensor("uint8", pixels, [1, height, width, 3]);
    const scores = (await session.run({ [session.inputNames[0]]: input }))[session.outputNames[0]].data;
    const index = scores.reduce((best, score, i) => (score > scores[best] ? i : best), 0);
    return (labels ?? classes)?.[index] ?? String(index);
  };
}

/** onnxruntime's JavaScript API has no metadata. The record is ASCII JSON near the end of the file. */
function readMetadata(file) {
  const text = new TextDecoder("latin1").decode(file.subarray(-(2 ** 22)));
  return JSON.parse(text.slice(text.lastIndexOf('{"format":'), text.lastIndexOf("}") + 1));
}
